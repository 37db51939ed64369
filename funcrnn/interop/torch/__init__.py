"""PyTorch: state dicts, live modules, `torch.save` files and TorchScript archives."""
