// Writes whole_tfjs/: a functional model with masks and random weights as TensorFlow.js saves it, and its outputs.
// Run it here with @tensorflow/tfjs 4.22 installed.
const fs = require("fs");
const tf = require("@tensorflow/tfjs");

const L = tf.layers;
const through = (x, ...layers) => layers.reduce((y, layer) => layer.apply(y), x);
const tokens = tf.input({ shape: [6] });
const embedded = L.embedding({ inputDim: 9, outputDim: 4, maskZero: true }).apply(tokens);
const both = L.bidirectional({ layer: L.lstm({ units: 2, returnSequences: true }), mergeMode: "concat" }).apply(embedded);
const inner = tf.sequential({ layers: [L.dense({ units: 3, inputShape: [4] }), L.batchNormalization()] });
const ends = [
  through(both, L.timeDistributed({ layer: L.dense({ units: 3, activation: "hardSigmoid" }) }), L.gru({ units: 2 })),
  through(both, L.layerNormalization(), L.globalAveragePooling1d({}), inner),
  through(both, L.leakyReLU(), L.simpleRNN({ units: 2 }), L.repeatVector({ n: 2 }), L.flatten()),
  through(embedded, L.conv1d({ filters: 2, kernelSize: 2, padding: "same" }), L.averagePooling1d({ poolSize: 4, padding: "same" }), L.flatten()),
];
const model = tf.model({ inputs: tokens, outputs: through(ends, L.concatenate(), L.dropout({ rate: 0.5 })) });
model.weights.forEach((weight, i) => {
  const values = tf.randomNormal(weight.shape, 0, 0.5, "float32", i + 1);
  weight.write(weight.name.includes("variance") ? values.abs().add(0.1) : values);
});
const xs = tf.tensor([[3, 1, 4, 1, 5, 8], [2, 6, 0, 5, 0, 0], [0, 0, 7, 3, 2, 3]]);

model.save(
  tf.io.withSaveHandler(async ({ modelTopology, weightSpecs, weightData }) => {
    const weightsManifest = [{ paths: ["./weights.bin"], weights: weightSpecs }];
    fs.mkdirSync("whole_tfjs", { recursive: true });
    fs.writeFileSync("whole_tfjs/model.json", JSON.stringify({ modelTopology, weightsManifest }));
    fs.writeFileSync("whole_tfjs/weights.bin", Buffer.from(weightData));
    fs.writeFileSync("whole_tfjs/outputs.json", JSON.stringify({ xs: xs.arraySync(), ys: model.predict(xs).arraySync() }));
  }),
);
