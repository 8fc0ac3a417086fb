// Sends one message with the real client, and prints each state that the answer's parts went through.
import { DefaultChatTransport, readUIMessageStream, validateUIMessages } from "ai";

const transport = new DefaultChatTransport({ api: `${process.argv[2]}/chat` });
const messages = [{ id: "q1", role: "user", parts: [{ type: "text", text: "Write." }] }];
const stream = await transport.sendMessages({ chatId: "chat", trigger: "submit-message", messages });
const states = {};
let message;
for await (message of readUIMessageStream({ stream, terminateOnError: true })) {
  for (const part of message.parts) {
    const seen = (states[part.type] ??= []);
    const state = part.type.startsWith("data-") ? part.data : part.output;
    if (state !== undefined && JSON.stringify(state) !== JSON.stringify(seen.at(-1))) seen.push(state);
  }
}
await validateUIMessages({ messages: [message] });
console.log(JSON.stringify({ states, parts: message.parts }));
