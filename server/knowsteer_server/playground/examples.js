// What an empty chat offers. Each example sets some controls, and asks a question.

import { byId, element } from "./dom.js";

const EXAMPLES = [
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

export function offerExamples(ask) {
  const possible = EXAMPLES.filter(({ controls }) => Object.entries(controls).every(canChoose));
  for (const { title, question, controls } of possible) {
    const button = element("button");
    button.append(element("b", title), element("span", question, { className: "quiet" }));
    button.onclick = () => {
      for (const [id, value] of Object.entries(controls)) byId(id).value = value;
      ask(question);
    };
    byId("examples").append(button);
  }
}

function canChoose([id, value]) {
  const option = [...byId(id).options].find((each) => each.value === value);
  return option && !option.disabled && (option.selected || !byId(id).closest("fieldset").disabled);
}
