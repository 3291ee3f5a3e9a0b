// This keeps a page up to date, without moving the focus or closing what the operator has opened.

// A notice is for the action that led here, and must not come back on a reload.
const address = new URL(location);
if (address.searchParams.has("done")) {
  address.searchParams.delete("done");
  history.replaceState(null, "", address);
}

// Reloading the answer to a button must not press it again.
const answer = document.querySelector("[data-reloads]");
if (answer) history.replaceState(null, "", answer.dataset.reloads);

// The second half of a double click presses nothing, on this page or the next. Nor is a form sent twice.
addEventListener("click", (event) => event.detail > 1 && event.target.closest("button, summary") && event.preventDefault());
let leaving = false;
addEventListener("pageshow", () => (leaving = false));
addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (leaving) event.preventDefault();
  leaving = true;
});

const identity = (control) => [control.href, control.form?.action, control.closest("li")?.querySelector("form")?.action, control.tagName, control.id].join();
const controls = (part) => [...part.querySelectorAll("a, button, summary")];

function inUse(part) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && selection.containsNode(part, true);
  return selected || part.querySelector("details[open], :is(a, button):active");
}

function replace(part, fresh) {
  const focused = part.contains(document.activeElement) && identity(document.activeElement);
  const twins = () => controls(part).filter((control) => identity(control) === focused);
  const place = twins().indexOf(document.activeElement);
  part.replaceChildren(...fresh.childNodes);
  twins()[place]?.focus({ preventScroll: true });
}

async function refresh() {
  const response = await fetch(location, { signal: AbortSignal.timeout(10_000) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (!fresh) throw new Error(page.querySelector("main .banner:not([hidden])")?.textContent ?? "log in again");
    if (fresh.innerHTML !== part.innerHTML && !inUse(part)) replace(part, fresh);
  }
}

const stale = document.querySelector("#stale");
while (document.querySelector("[data-live]")) {
  await new Promise((resolve) => setTimeout(resolve, document.querySelector("#stop") ? 1000 : 3000));
  if (document.hidden) continue;
  try {
    await refresh();
    stale.hidden = true;
  } catch (error) {
    const cause = error.name === "Error" ? error.message : "the console does not answer";
    stale.textContent = `This page is out of date: ${cause}.`;
    stale.hidden = false;
  }
}
