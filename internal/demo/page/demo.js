// The server holds the state. This only draws it, and passes presses on.

const buttons = [...document.querySelectorAll("#actions button")];
const lanes = ["left", "right"].map((id) => {
  const lane = document.querySelector("template").content.firstElementChild.cloneNode(true);
  lane.id = id;
  watchChoice(lane);
  document.querySelector("#lanes").append(lane);
  return lane;
});
const money = (cents) => (cents / 100).toLocaleString("en-US", { style: "currency", currency: "USD" });

// This is why the latest press in this tab was not taken. It is shown until the running action ends.
let refusal = "";

// This tab has chosen a mode, and the lanes are not in it yet.
let choosing = false;

// A key changes a closed list at once, so that only browses it. Enter, or leaving the list, then makes the choice.
function watchChoice(lane) {
  const select = lane.querySelector("select");
  let byKey = false;
  const choose = () => {
    delete select.dataset.browsing;
    if (select.value !== select.dataset.mode) press("reset", { [lane.id]: select.value });
  };
  const noteKey = () => {
    byKey = true;
    setTimeout(() => (byKey = false));
  };
  select.addEventListener("keypress", noteKey);
  select.addEventListener("keydown", (event) => {
    if (event.key === "Escape") delete select.dataset.browsing;
    if (event.key !== "Enter" || !select.dataset.browsing) return noteKey();
    event.preventDefault();
    choose();
  });
  select.addEventListener("change", () => (byKey ? (select.dataset.browsing = "yes") : choose()));
  select.addEventListener("blur", () => select.dataset.browsing && choose());
}

function set(element, text, bad) {
  if (element.textContent !== text) element.textContent = text;
  element.classList.toggle("bad", bad === true);
  element.classList.toggle("good", bad === false);
}

function drawLane(lane, state, modes) {
  const part = (name) => lane.querySelector("." + name);
  const figure = (name, text, bad) => (state.known ? set(part(name), text, bad) : set(part(name), "?"));
  const select = lane.querySelector("select");
  if (select.length === 0) select.append(...modes.map((mode) => new Option(mode)));
  select.dataset.mode = state.mode;
  const undecided = select.dataset.browsing || choosing;
  if (select.value !== state.mode && !undecided) select.value = state.mode;
  set(part("hint"), select.dataset.browsing ? "Press Enter to start over in this mode." : "Another mode starts both lanes over.");
  set(part("summary"), state.summary);
  figure("balance", money(state.balance));
  figure("wrong", money(state.wronglyTaken), state.wronglyTaken > 0);
  figure("counts", `${state.checkouts} / ${state.charges}`);
  figure("lost", String(state.unsettled), state.unsettled > 0 && state.outcome ? true : undefined);
  set(part("outcome"), state.outcome, !state.outcome.startsWith("Nothing"));
  const more = state.markerCount - state.markers?.length;
  figure("markers", (state.markers?.join(" ") || "none") + (more > 0 ? ` and ${more} more` : ""));
  drawTimeline(part("timeline"), state.timeline);
}

function drawTimeline(list, entries) {
  const latest = JSON.stringify([entries.length, entries.at(-1)]);
  if (list.dataset.latest === latest) return;
  list.dataset.latest = latest;
  list.replaceChildren(...entries.map((entry) => {
    const item = Object.assign(document.createElement("li"), { className: entry.kind });
    item.append(Object.assign(document.createElement("small"), { textContent: entry.at }), `${entry.who} ${entry.text}`);
    return item;
  }));
  list.scrollTop = list.scrollHeight;
}

function drawStatus({ text, busy, failed }) {
  if (!busy && !failed) refusal = "";
  set(document.querySelector("#status"), `${text} ${refusal}`.trim(), failed || undefined);
  // The buttons are never disabled outright, which would lose the keyboard's place.
  for (const button of buttons) button.setAttribute("aria-disabled", Boolean(busy));
}

async function refresh() {
  try {
    const state = await (await fetch("state", { signal: AbortSignal.timeout(10_000) })).json();
    set(document.querySelector("#broker"), "Running on " + state.brokerName);
    state.lanes.forEach((lane, i) => drawLane(lanes[i], lane, state.modes));
    drawStatus(state.status);
  } catch {
    drawStatus({ text: "The demo does not answer. This page goes on once it runs again.", failed: true });
  }
}

// Any other failure is in the next state.
async function press(name, modes = {}) {
  choosing = Object.keys(modes).length > 0;
  const response = await fetch("actions/" + name, { method: "POST", body: new URLSearchParams(modes) }).catch(() => {});
  choosing = false;
  if (response?.status === 409) refusal = await response.text();
}

addEventListener("resize", () => {
  for (const list of document.querySelectorAll(".timeline")) list.scrollTop = list.scrollHeight;
});
for (const button of buttons) button.addEventListener("click", () => press(button.id));
for (;;) {
  await refresh();
  await new Promise((resolve) => setTimeout(resolve, 200));
}
