// Writes tfjs/: a small model with random weights as TensorFlow.js saves it, and its outputs.
// Run it here with @tensorflow/tfjs 4.22 installed.
const fs = require("fs");
const tf = require("@tensorflow/tfjs");

const every = { returnSequences: true };
const model = tf.sequential({
  layers: [
    tf.layers.lstm({ units: 4, inputShape: [5, 3], ...every }),
    tf.layers.bidirectional({ layer: tf.layers.gru({ units: 3, ...every }), mergeMode: "sum" }),
    tf.layers.simpleRNN({ units: 2, activation: "softsign", goBackwards: true, ...every }),
    tf.layers.rnn({ cell: [tf.layers.lstmCell({ units: 2 }), tf.layers.gruCell({ units: 3 })], ...every }),
  ],
});
model.setWeights(model.getWeights().map((weight, i) => tf.randomNormal(weight.shape, 0, 0.5, "float32", i + 1)));
const xs = tf.randomNormal([2, 5, 3], 0, 1, "float32", 100);

model.save(
  tf.io.withSaveHandler(async ({ modelTopology, weightSpecs, weightData }) => {
    const weightsManifest = [{ paths: ["./weights.bin"], weights: weightSpecs }];
    fs.mkdirSync("tfjs", { recursive: true });
    fs.writeFileSync("tfjs/model.json", JSON.stringify({ modelTopology, weightsManifest }));
    fs.writeFileSync("tfjs/weights.bin", Buffer.from(weightData));
    fs.writeFileSync("tfjs/outputs.json", JSON.stringify({ xs: xs.arraySync(), ys: model.predict(xs).arraySync() }));
  }),
);
