// The key, and whose it is. The window gets the event "tenant" whenever that changes.

import { hasKey, setKey } from "./api.js";
import { $, count, setText, showDialog } from "./dom.js";
import * as drafts from "./drafts.js";
import * as meters from "./meters.js";
import * as storage from "./storage.js";

const NEEDED = "This daemon needs a key.";
let tenant = null;
let declined = false;

/** Null while it is not known. */
export function setTenant(name) {
  if (name === tenant) return;
  tenant = name;
  storage.belongTo(name);
  if (name !== null && !hasKey()) drafts.adoptUnowned(); // With keys, they could be anyone's.
  $("key-button").hidden = name !== null && !hasKey();
  setText($("key-button"), name === null ? "API key" : `Tenant: ${name}`);
  dispatchEvent(new CustomEvent("tenant", { detail: name }));
}

export const isKnown = () => tenant !== null;

function changeKey(key) {
  setKey(key);
  setTenant(null);
}

async function askForKey(reason) {
  setText($("key-reason"), reason);
  $("forget").hidden = tenant === null;
  setText($("forget"), `Forget the key and ${count(drafts.all().length, "draft")}`);
  if ($("key-dialog").open) return;
  const answer = await showDialog($("key-dialog"));
  declined = answer !== "use";
  if (answer === "forget") storage.forgetAll();
  if (answer) changeKey(answer === "use" ? $("key").value.trim() : null);
  $("key").value = "";
  dispatchEvent(new Event("keychange"));
}

$("key-button").onclick = () => askForKey("Enter the key for this tab.");
addEventListener("refused", () => {
  const hadKey = hasKey();
  changeKey(null);
  $("key-button").hidden = false;
  meters.showGap(NEEDED);
  if (hadKey) askForKey("The daemon refused that key.");
  else if (!declined && !$("key-dialog").open) askForKey(NEEDED);
});
