// A client that needs only the .proto files. It prints the explanation as JSON.
//
//   npm install --prefix examples/node
//   node examples/node/explain.js "Who built the Kell bridge?" "Mara Voss built the Kell bridge."
//
// It reads ASKWHY_SERVER (default localhost:50051), ASKWHY_TOKEN and ASKWHY_MODEL.
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const { ASKWHY_SERVER = "localhost:50051", ASKWHY_TOKEN, ASKWHY_MODEL: model } = process.env;
const [question, passage] = process.argv.slice(2);
if (process.argv.length !== 4) {
  console.error("usage: node explain.js QUESTION PASSAGE");
  process.exit(2);
}

const definition = protoLoader.loadSync("askwhy/v1/attribution.proto", {
  includeDirs: [fileURLToPath(new URL("../../protos", import.meta.url))],
  keepCase: true,
  defaults: true,
});
const { AttributionService } = grpc.loadPackageDefinition(definition).askwhy.v1;

// For TLS, use grpc.credentials.createSsl(). The default policy would use one replica only.
const client = new AttributionService(ASKWHY_SERVER, grpc.credentials.createInsecure(), {
  "grpc.service_config": JSON.stringify({ loadBalancingConfig: [{ round_robin: {} }] }),
  "grpc.enable_http_proxy": 0, // A proxy could read the token on a plaintext channel.
});
const metadata = new grpc.Metadata();
if (ASKWHY_TOKEN) metadata.set("authorization", `Bearer ${ASKWHY_TOKEN.trim()}`);

const request = { question, model, context: { passage } };
client.explain(request, metadata, { deadline: Date.now() + 300_000 }, (error, response) => {
  client.close();
  if (error) {
    console.error(error.message);
    process.exitCode = 1;
    return;
  }
  // A word's start and end count code points: use [...question].slice(start, end).
  console.log(JSON.stringify(response.explanation, null, 2));
});
