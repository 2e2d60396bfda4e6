// Draws branches. Rows and tokens are kept between drawings, so that selections stay.

import { $, count, element, link, setText, short, span } from "./dom.js";

const HEAD = 24; // The tokens that stay at each end of a long branch.
const TAIL = 96;
const STRIDE = 32; // By so many the part between them grows, or each new token would move all.
const TINTS = 5;
const NEW_TOKENS = 1500; // About so many are drawn at a time, and then input gets its turn.
const ORIGINS = { join: "joined", load: "loaded", take: "taken", compact: "compacted" };

export class Tree {
  rows = new Map(); // Those in view, in their order.
  #redraw;
  #turn = 0; // The row whose tokens are drawn first.
  #timer = null;

  /** `redraw` is for when the user folds or expands a row, and for tokens that were left over. */
  constructor(redraw) {
    this.#redraw = redraw;
  }

  draw({ top, depth }, measure) {
    const before = this.rows;
    this.rows = new Map();
    const place = (list, branches) => {
      const items = branches.map((branch) => {
        const row = before.get(branch.id) ?? new Row(this.#redraw);
        this.rows.set(branch.id, row);
        row.update(branch);
        place(row.list, row.folded ? [] : branch.children);
        return row.item;
      });
      setChildren(list, items);
    };
    place($("tree"), top);
    $("tree").style.setProperty("--indent", `${Math.max(10, Math.min(26, 260 / depth))}px`);
    this.#drawTokens([...this.rows.values()], measure);
  }

  #drawTokens(rows, measure) {
    clearTimeout(this.#timer);
    let added = 0;
    for (const row of [...rows.slice(this.#turn), ...rows.slice(0, this.#turn)]) {
      if (added > NEW_TOKENS) {
        this.#turn = rows.indexOf(row);
        this.#timer = setTimeout(this.#redraw, 30);
        return;
      }
      added += row.showTokens(measure);
    }
  }
}

/** Moves as few as it can. */
function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const old of [...parent.childNodes]) if (!wanted.has(old)) old.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

class Row {
  branch = null;
  tokens = []; // Those in view.
  folded = false;
  #whole = false;
  #marked = "";
  #dot = element("button", { className: "dot", tabIndex: -1 });
  #text = span("text");
  #more = link("", null);
  #marks = span("marks");
  #who = span("who");
  element = element("div", {}, this.#dot, this.#text, span("facts", this.#marks, this.#who));
  list = element("ul");
  item = element("li", {}, this.element, this.list);

  constructor(redraw) {
    this.element.row = this;
    this.#more.tabIndex = -1;
    this.fold = this.#dot.onclick = () => {
      this.folded = !this.folded && this.branch.children.length > 0;
      redraw();
    };
    this.expand = this.#more.onclick = () => {
      this.#whole = true;
      redraw();
    };
  }

  update(branch) {
    this.branch = branch;
    const { last, children, wins } = branch;
    const { owner, title } = last;
    const state = owner?.tip === last ? owner.state : "closed";
    setClass(this.element, `row ${title ? "child" : state}`);
    setClass(this.item, wins ? "wins" : "");
    this.#dot.disabled = !children.length;
    this.#dot.ariaExpanded = children.length ? String(!this.folded) : null;
    this.#dot.ariaLabel = title ?? `Sequence ${owner.number}, ${state}`;
    if (title) return setText(this.#text, title);
    this.#showMarks([...last.marks.values()]);
    setText(this.#who, this.#facts().filter(Boolean).join(" · "));
  }

  /** As it is read aloud. */
  get summary() {
    const chosen = this.branch.wins && "On the chosen path";
    return [chosen, this.#marks.textContent, this.#who.textContent].filter(Boolean).join(". ");
  }

  #facts() {
    const { last, logprob } = this.branch;
    const isKnown = logprob !== null && !Number.isNaN(logprob);
    const name = `${ORIGINS[last.owner.origin] ?? ""} #${last.owner.number}`.trim();
    return [isKnown && `log p ${short(logprob)}`, count(last.end, "token"), name];
  }

  /** Gives the count of the new ones. */
  showTokens(measure) {
    if (this.branch.last.title) return 0;
    const all = this.branch.tokens;
    const strides = this.#whole ? 0 : Math.floor((all.length - HEAD - TAIL) / STRIDE);
    const hidden = Math.max(0, strides * STRIDE);
    this.tokens = all.toSpliced(HEAD, hidden);
    const added = this.tokens.filter((token) => !token.node).length;
    const nodes = this.tokens.map((token) => nodeOf(token, measure));
    if (hidden) nodes.splice(HEAD, 0, this.#more);
    setText(this.#more, `… ${hidden} more tokens …`);
    setChildren(this.#text, nodes);
    return added;
  }

  #showMarks(marks) {
    if (this.#marked === (this.#marked = JSON.stringify(marks))) return;
    const badges = marks.map(({ label, score, chosen }) => {
      const scored =
        score !== undefined && `score ${typeof score === "number" ? short(score) : score}`;
      const words = [chosen && "✓ chosen", label, scored].filter(Boolean);
      return words.length ? span(chosen ? "mark chosen" : "mark", words.join(" · ")) : "";
    });
    this.#marks.replaceChildren(...badges);
  }
}

function nodeOf(token, measure) {
  token.node ??= Object.assign(span("", token.text.replaceAll("\n", "↵\u200b")), { token });
  const tint = Math.round(TINTS * measure.tint(token));
  const look = token.gone ? "gone" : `${token.kind} tint-${tint}`;
  if (token.look !== look) token.node.className = token.look = look;
  return token.node;
}

function setClass(node, name) {
  if (node.className !== name) node.className = name;
}
