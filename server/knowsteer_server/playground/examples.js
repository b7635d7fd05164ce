// What an empty chat offers. Each example asks a question, with only its own controls set.

import { byId, element } from "./dom.js";
import { clearProblem, showNotice } from "./problems.js";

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
  const option = [...byId(id).options].find((each) => each.value === value);
  return option && !option.disabled && (option.selected || !byId(id).closest("fieldset").disabled);
}
