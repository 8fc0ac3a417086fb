// Plays a visitor with the real client: sends one message, answers each approval, prints what it saw.
import {
  DefaultChatTransport,
  lastAssistantMessageIsCompleteWithApprovalResponses,
  readUIMessageStream,
  validateUIMessages,
} from "ai";

const [url, verdict] = process.argv.slice(2);
const transport = new DefaultChatTransport({ api: `${url}/chat` });
const question = { id: "q1", role: "user", parts: [{ type: "text", text: "Refund order 7." }] };
const previews = [];

async function exchange(answer) {
  const messages = answer ? [question, answer] : [question];
  const stream = await transport.sendMessages({ chatId: "chat", trigger: "submit-message", messages });
  for await (answer of readUIMessageStream({ message: answer, stream, terminateOnError: true })) {
    for (const part of answer.parts) {
      if (part.preliminary && previews.at(-1) !== part.output) previews.push(part.output);
    }
  }
  return answer;
}

const reload = async () => validateUIMessages({ messages: await (await fetch(`${url}/history`)).json() });

const asked = await exchange();
const reloaded = await reload();
const answered = structuredClone(asked);
for (const part of answered.parts.filter((part) => part.state === "approval-requested")) {
  part.state = "approval-responded";
  part.approval = { id: part.approval.id, approved: verdict === "approve", reason: "Too late." };
}
const sendsByItself = lastAssistantMessageIsCompleteWithApprovalResponses({ messages: [answered] });
const final = await exchange(answered);
console.log(JSON.stringify({ previews, asked, reloaded, sendsByItself, final, history: await reload() }));
