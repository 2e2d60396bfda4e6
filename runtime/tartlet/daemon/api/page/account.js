// The key, and whose it is.

import { hasKey, setKey } from "./api.js";
import { $, count, setText, showDialog } from "./dom.js";
import * as drafts from "./drafts.js";
import * as storage from "./storage.js";

let tenant = null;
let declined = false;

export const isKnown = () => tenant !== null;

export function setTenant(name) {
  if (isKnown()) return name !== tenant && startAnew();
  tenant = name;
  storage.belongTo(name);
  if (!hasKey()) drafts.adoptUnowned(); // On a daemon with keys, they could be anyone's.
  $("key-button").hidden = !hasKey();
  setText($("key-button"), `Tenant: ${name}`);
}

/** A page serves one tenant. Only loading it again also ends the browser's history of edits. */
function startAnew() {
  document.body.hidden = true;
  location.reload();
}

async function askForKey(reason) {
  setText($("key-reason"), reason);
  $("forget").hidden = !isKnown();
  setText($("forget"), `Forget the key and ${count(drafts.all().length, "draft")}`);
  if ($("key-dialog").open) return;
  const answer = await showDialog($("key-dialog"));
  const key = $("key").value.trim();
  $("key").value = "";
  declined = !answer;
  if (declined) return;
  if (answer === "forget") storage.forgetAll();
  setKey(answer === "use" ? key : null);
  if (isKnown()) startAnew();
  else dispatchEvent(new Event("keychange"));
}

$("key-button").onclick = () => askForKey("Enter the key for this tab.");
addEventListener("refused", () => {
  if (isKnown()) return startAnew();
  $("key-button").hidden = false;
  if (hasKey()) askForKey("The daemon refused that key.");
  else if (!declined && !$("key-dialog").open) askForKey("This daemon needs a key.");
  setKey(null);
});
// The Back button may bring the page back as it was under another key.
addEventListener("pageshow", ({ persisted }) => persisted && startAnew());
