"""Small Keras models that between them have every layer. It runs under Keras 2 too, for `record_whole_keras2.py`."""

import numpy as np

EVERY_STEP = {"return_sequences": True}
_RNG = np.random.default_rng(0)
VALID = np.array([[1] * 8, [1, 1, 1, 0, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1, 1, 1]], bool)
XS = _RNG.normal(size=(3, 8, 4)).astype(np.float32)
TOKENS = (_RNG.integers(1, 9, (3, 8)) * VALID).astype(np.int32)
PADDED = np.where(VALID[..., None], XS, np.float32(-1))


def randomized(model):
    rng = np.random.default_rng(0)
    for weight in model.weights:
        values = rng.normal(size=weight.shape) / 2
        weight.assign(
            np.asarray(abs(values) + 0.1 if "variance" in weight.name else values).astype(np.array(weight).dtype)
        )
    return model


def catalogue(keras):
    """`{name: (a function that makes the model, its input)}`."""
    L, Input, Model = keras.layers, keras.Input, keras.Model

    def sequential(shape, *members):
        return keras.Sequential([Input(shape), *members])

    def forecaster():
        return sequential(
            (None, 4),
            L.Conv1D(4, 2, padding="causal", dilation_rate=2, activation="gelu"),
            L.BatchNormalization(),
            L.LSTM(3, dropout=0.1, recurrent_dropout=0.2, **EVERY_STEP),
            L.LayerNormalization(),
            L.Bidirectional(L.GRU(2), merge_mode="sum"),
            L.Dropout(0.5),
            L.Dense(3, use_bias=False),
            L.LeakyReLU(),
            L.Dense(2, activation="softmax", name="head"),
        )

    def convolutions():
        return sequential(
            (8, 4),
            L.ZeroPadding1D((1, 2)),
            L.Conv1D(4, 3, strides=2, padding="same", groups=2),
            L.PReLU(shared_axes=[1]),
            L.UpSampling1D(2),
            L.AveragePooling1D(3, 2, padding="same"),
            L.BatchNormalization(center=False, scale=False),
            L.Conv1D(3, 2),
            L.ReLU(max_value=0.8),
            L.Cropping1D((0, 1)),
            L.MaxPooling1D(2, 1),
            L.Permute((2, 1)),
            L.Flatten(),
            L.Dense(6),
            L.Reshape((-1, 2)),
            L.SimpleRNN(2, go_backwards=True),
        )

    def tagger():
        return sequential(
            (None,),
            L.Embedding(9, 4, mask_zero=True),
            L.SpatialDropout1D(0.2),
            L.Bidirectional(L.LSTM(2, **EVERY_STEP)),
            L.TimeDistributed(L.Dense(3, activation="tanh")),
            L.GRU(3, go_backwards=True, **EVERY_STEP),
            L.Dense(2),
        )

    def masked_branches():
        x = Input((None, 4))
        masked = L.Masking(-1.0)(x)
        dense = L.Dense(4)(masked)
        stacked = L.RNN([L.LSTMCell(2), L.GRUCell(3)], **EVERY_STEP)(L.Multiply()([masked, dense]))
        ends = [
            L.GlobalAveragePooling1D()(L.Add()([masked, dense])),
            L.GlobalAveragePooling1D()(L.Concatenate()([dense, x])),
            L.GlobalAveragePooling1D()(stacked),
            L.GlobalMaxPooling1D()(stacked),
            L.Bidirectional(L.SimpleRNN(2))(masked),
        ]
        return Model(x, L.Concatenate()(ends))

    def encoder_and_decoder():
        x = Input((None, 4))
        y, *state = L.Bidirectional(L.LSTM(2, return_state=True))(x)
        _, h, c = L.LSTM(2, return_state=True, **EVERY_STEP)(L.Masking(-1.0)(x), initial_state=state[2:])
        ys = L.Bidirectional(L.GRU(2, **EVERY_STEP), merge_mode=None)(L.RepeatVector(3)(y), initial_state=[c, state[0]])
        return Model(x, [L.TimeDistributed(L.Dense(1))(L.Subtract()(list(ys))), h])

    def attention():
        x = Input((8, 4))
        ys = L.GRU(3, **EVERY_STEP)(x)
        context = L.Dot((2, 1))([L.Activation("softmax")(L.Dot(2, normalize=True)([ys, ys])), ys])
        weights = L.Softmax(axis=1)(L.Dense(1)(ys))
        mixed = L.Average()([context, L.Multiply()([ys, weights]), L.GlobalMaxPooling1D(keepdims=True)(ys)])
        return Model(x, L.Concatenate(axis=1)([L.Maximum()([mixed, ys]), L.Minimum()([mixed, ys])]))

    def shared_and_nested():
        inner = Input((None, 4))
        frozen = L.Dense(4, trainable=False)(L.BatchNormalization()(inner))
        encoder = Model(inner, L.Dense(4)(L.GRU(4)(frozen)), name="the.encoder")
        left, right, head = Input((None, 4)), Input((None,), dtype="int32"), sequential((4,), L.Dense(2), L.ELU())
        return Model([left, right], [head(encoder(left)), encoder(L.Embedding(9, 4)(right))])

    def on_each_step():
        return sequential(
            (2, 4, 4),
            L.TimeDistributed(L.Conv1D(3, 2, activation="relu")),
            L.TimeDistributed(sequential((3, 3), L.MaxPooling1D(2, 1), L.LSTM(2, **EVERY_STEP), L.Flatten())),
            L.TimeDistributed(L.LayerNormalization(center=False)),
            L.GRU(2),
        )

    def without_a_time_axis():
        return sequential((4,), L.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1]), L.Reshape((4, 1)), L.LSTM(2))

    inputs = {
        forecaster: XS,
        convolutions: XS,
        tagger: TOKENS,
        masked_branches: PADDED,
        encoder_and_decoder: PADDED,
        attention: XS,
        shared_and_nested: (XS, TOKENS),
        on_each_step: XS.reshape(3, 2, 4, 4),
        without_a_time_axis: XS[:, 0],
    }
    return {make.__name__: (lambda make=make: randomized(make()), xs) for make, xs in inputs.items()}
