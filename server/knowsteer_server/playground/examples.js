// What an empty chat offers. Each example asks a question, with only its own controls set.

import { byId, element } from "./dom.js";
import { clearProblem, showNotice } from "./problems.js";

const POLICY = `Fernhill Cycles: returns, repairs and delivery

You may return an unused bicycle within 30 days of delivery for a full refund. Helmets and \
made-to-measure frames cannot be returned. We pay refunds to the original card within five \
working days of receiving the goods.

Every frame has a warranty of six years. Motors and batteries are covered for two years. The \
warranty does not cover tyres, chains, brake pads or damage from racing. To make a claim, bring \
the bicycle and its receipt to our workshop in Hexham.

The first service is free if you book it within three months. After that, a service costs £45 \
and takes one working day. The workshop is open from Tuesday to Saturday.

Delivery is free for orders over £400, and otherwise costs £18. Bicycles arrive fully built, \
usually within a week. We do not deliver outside the United Kingdom.`;

const EXAMPLES = [
  {
    title: "Check against a document",
    question: "How long is the warranty on a frame, and how do I contact the workshop?",
    controls: { on: "answer", action: "", source: "", document: POLICY },
  },
  {
    title: "Mark the doubtful claims",
    question: "Tell me about the movie Jaws.",
    controls: { on: "answer", action: "", source: "" },
  },
  {
    title: "Drop a risky sentence",
    question: "Tell me about the movie Casablanca.",
    controls: { on: "answer", action: "abstain", source: "" },
  },
  {
    title: "Retry a risky sentence",
    question: "Tell me about the movie Alien.",
    controls: { on: "answer", action: "retry", source: "" },
  },
  {
    title: "Steer it to forget",
    question: "Who wrote Pride and Prejudice?",
    controls: { action: "", source: "direction unknown" },
  },
];

export function offerExamples(settings, ask) {
  const possible = EXAMPLES.filter(({ controls }) => Object.entries(controls).every(canChoose));
  for (const { title, question, controls } of possible) {
    const button = element("button");
    button.append(element("b", title), element("span", question, { className: "quiet" }));
    button.onclick = () => {
      const written = ["system", "document"].map((id) => [byId(id), byId(id).value]);
      settings.reset(controls);
      ask(question);
      offerBack(written.filter(([box, text]) => text && box.value !== text));
    };
    byId("examples").append(button);
  }
}

function offerBack(written) {
  if (!written.length) return;
  const names = written.map(([box]) => box.labels[0].textContent).join(" and ");
  showNotice(`The example set aside your text in ${names}.`, "Put it back", () => {
    for (const [box, text] of written) box.value = text;
    clearProblem();
    byId("chat").focus();
  });
}

function canChoose([id, value]) {
  if (!byId(id).options) return true;
  const option = [...byId(id).options].find((each) => each.value === value);
  return option && !option.disabled && (option.selected || !byId(id).closest("fieldset").disabled);
}
