const status = document.querySelector("#status");
const buttons = [...document.querySelectorAll("#actions button")];
const lanes = ["left", "right"].map((id) => {
  const lane = document.querySelector("template").content.firstElementChild.cloneNode(true);
  lane.id = id;
  lane.querySelector("select").addEventListener("change", () => act("reset"));
  document.querySelector("#lanes").append(lane);
  return lane;
});
const money = (cents) => (cents / 100).toLocaleString("en-US", { style: "currency", currency: "USD" });
const chosen = () => new URLSearchParams(lanes.map((lane) => [lane.id, lane.querySelector("select").value]));
let busy = false;
let resetNext = false;
let shown = "";

function draw(lane, state, modes) {
  const set = (name, text, bad) => {
    const element = lane.querySelector("." + name);
    if (element.textContent !== text) element.textContent = text;
    element.classList.toggle("bad", bad === true);
    element.classList.toggle("good", bad === false);
  };
  const select = lane.querySelector("select");
  if (select.length === 0) select.append(...modes.map((mode) => new Option(mode, mode, false, mode === state.mode)));
  set("summary", state.summary);
  set("balance", money(state.balance));
  set("wrong", money(state.wronglyTaken), state.wronglyTaken > 0);
  set("counts", `${state.checkouts} / ${state.charges}`);
  set("lost", String(state.lost), state.lost > 0 && state.outcome ? true : undefined);
  set("outcome", state.outcome, !state.outcome.startsWith("Nothing"));
  set("markers", state.markers.join(" ") || "none");

  const timeline = lane.querySelector(".timeline");
  timeline.replaceChildren(...state.timeline.map((entry) => {
    const item = Object.assign(document.createElement("li"), { className: entry.kind });
    item.append(Object.assign(document.createElement("small"), { textContent: entry.at }), `${entry.who} ${entry.text}`);
    return item;
  }));
  timeline.scrollTop = timeline.scrollHeight;
}

async function ask(path, options) {
  const response = await fetch(path, options);
  const text = await response.text();
  if (!response.ok) throw new Error(text);
  return text;
}

async function refresh() {
  const text = await ask("state");
  if (text === shown) return;
  shown = text;
  const state = JSON.parse(text);
  document.querySelector("#broker").textContent = "on " + state.broker;
  state.lanes.forEach((lane, i) => draw(lanes[i], lane, state.modes));
}

// The buttons are never disabled outright, which would lose the keyboard's place.
async function act(name) {
  resetNext = busy && (resetNext || name === "reset");
  if (busy) return;
  const setBusy = (value) => buttons.forEach((button) => button.setAttribute("aria-disabled", (busy = value)));
  setBusy(true);
  status.textContent = "Running…";
  try {
    await ask("actions/" + name, { method: "POST", body: chosen() });
    await refresh();
    status.textContent = "";
  } catch (error) {
    status.textContent = error.message;
  }
  setBusy(false);
  if (resetNext) act("reset");
}

for (const button of buttons) button.addEventListener("click", () => act(button.id));
for (;;) {
  await refresh().catch((error) => (status.textContent = "The demo does not answer: " + error.message));
  await new Promise((resolve) => setTimeout(resolve, 200));
}
