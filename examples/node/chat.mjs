// A chat client made from inference.proto alone. It streams two turns, cancels a third, and handles a refusal.
//
//     npm install --prefix examples/node
//     node examples/node/chat.mjs [HOST:PORT]

import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";

const PROTO = fileURLToPath(new URL("../../proto/kvbaton/v1/inference.proto", import.meta.url));
const ADDRESS = process.argv[2] ?? process.env.KVBATON_ADDRESS ?? "127.0.0.1:50051";
const TRIES = 5;

const { Inference } = grpc.loadPackageDefinition(loader.loadSync(PROTO, { defaults: true })).kvbaton.v1;
const stub = new Inference(ADDRESS, grpc.credentials.createInsecure());

function start(messages, sampling) {
  const metadata = new grpc.Metadata();
  if (process.env.KVBATON_API_KEY) metadata.set("authorization", `Bearer ${process.env.KVBATON_API_KEY}`);
  const request = { messages, sampling: { temperature: 0, ...sampling } };
  return stub.chat(request, metadata, { deadline: Date.now() + 120_000 });
}

// Prints the answer as it comes, and returns it. A busy cluster says how long to wait before trying again.
async function chat(messages, sampling) {
  for (let tries = 1; ; tries++) {
    let text = "";
    try {
      for await (const chunk of start(messages, sampling)) {
        process.stdout.write(chunk.text);
        text += chunk.text;
        if (chunk.timings) {
          const { ttftMs, cacheN } = chunk.timings;
          console.log(`\n[TTFT ${ttftMs.toFixed(0)} ms, ${cacheN} tokens cached]`);
        }
      }
      return text;
    } catch (error) {
      const waitMs = error.metadata?.get("grpc-retry-pushback-ms")[0];
      if (!waitMs || tries === TRIES) throw error;
      console.log(`[busy: trying again in ${waitMs} ms]`);
      await sleep(Number(waitMs));
    }
  }
}

async function main() {
  const messages = [];
  for (const question of ["Name a river in Africa.", "Which sea does it flow into?"]) {
    console.log(`> ${question}`);
    messages.push({ role: "user", content: question });
    messages.push({ role: "assistant", content: await chat(messages, { maxTokens: 48 }) });
  }

  const story = [{ role: "user", content: "Tell me a long story." }];
  const call = start(story, { maxTokens: 1500, ignoreEos: true });
  await new Promise((resolve, reject) => {
    call.once("data", () => call.cancel()); // both pools stop, and free the request's pages
    call.on("error", (error) => (error.code === grpc.status.CANCELLED ? resolve() : reject(error)));
    call.on("end", resolve);
  });
  console.log("[cancelled after the first chunk]");

  try {
    await chat(story, { maxTokens: 100_000_000 });
  } catch (error) {
    if (error.code !== grpc.status.INVALID_ARGUMENT) throw error;
    console.log(`[refused: ${error.details}]`); // sending it again would not help
  }
}

try {
  await main();
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  stub.close();
}
