// Connecting to the server, and what each button does.

import { get, hasKey, useKey } from "./api.js";
import { Chat } from "./chat.js";
import { asCurl, asPython, copy, hideCode } from "./code.js";
import { byId, keepFocus } from "./dom.js";
import { offerExamples } from "./examples.js";
import { search } from "./latents.js";
import { offerMarks } from "./marks.js";
import { Mistake, clearProblem, showProblem } from "./problems.js";
import { Settings } from "./settings.js";

const message = byId("message");
let settings, chat;

async function connect() {
  try {
    const [profile, models] = await Promise.all([get("profile"), get("models")]);
    if (!settings) open(profile, models.data[0].id);
  } catch (error) {
    return fail(error);
  }
  clearProblem();
  byId("login").hidden = true;
  message.focus();
}

function open(profile, model) {
  offerMarks(profile);
  settings = new Settings(profile, model);
  chat = new Chat(settings);
  // A phone would cover the answer with its keyboard if the message box took the focus.
  offerExamples(settings, (question) => send(question, byId("chat")));
  byId("model").textContent = model;
  for (const id of ["chat", "composer", "settings", "new-chat", "open-settings"]) {
    byId(id).hidden = false;
  }
}

function fail(error) {
  if (error.status !== 401 || hasKey()) showProblem(error);
  if (error.status !== 401) return;
  byId("login").hidden = false;
  byId("key").focus();
}

// `home` takes the focus whenever the control that has it goes away.
async function send(question, home) {
  const again = home === byId("again");
  if (isBusy()) return;
  clearProblem();
  hideCode();
  byId("open-settings").ariaExpanded = false;
  const asked = chat.ask(question, { again });
  setBusy(true, home);
  try {
    await asked;
  } catch (error) {
    const unsent = error.refused || error instanceof Mistake;
    if (unsent && !again) message.value = [question, message.value].filter(Boolean).join("\n");
    fail(error);
  }
  setBusy(false, home);
}

const isBusy = () => byId("send").hidden;

function setBusy(busy, home) {
  byId("send").hidden = byId("again").ariaDisabled = busy;
  byId("stop").hidden = !busy;
  keepFocus(home);
}

function onSubmit(id, handle) {
  byId(id).onsubmit = (event) => {
    event.preventDefault();
    handle();
  };
}

// The first click of two can put another button under the pointer, as Send does with Stop.
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

for (const type of ["mousedown", "click"]) addEventListener(type, ignoreSecondClick, true);
onSubmit("login", () => {
  useKey(byId("key").value.trim());
  connect();
});
onSubmit("composer", () => {
  const question = message.value.trim();
  if (isBusy()) return;
  if (!question) return showProblem(new Mistake(message, "write something to send."));
  message.value = "";
  send(question, message);
});
onSubmit("search", () => search(Object.keys(settings.profile.saes), (found) => {
  settings.chooseLatent(found);
  byId("source").focus();
}));
message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("stop").onclick = () => chat.stop();
byId("again").onclick = () => send(chat.last.question, byId("again"));
byId("mark").onchange = () => chat.draw();
byId("curl").onclick = () => copy(asCurl(chat.last.answers.at(-1).request));
byId("python").onclick = () => copy(asPython(chat.last.answers.at(-1).request));
byId("new-chat").onclick = () => {
  chat.clear();
  clearProblem();
  byId("open-settings").ariaExpanded = false;
  message.focus();
};
byId("open-settings").onclick = ({ target }) => {
  target.ariaExpanded = target.ariaExpanded !== "true";
};
connect();
