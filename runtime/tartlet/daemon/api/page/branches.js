// Chooses what to show of a Forest, as a tree of branches.

const MAX_LEAVES = 300;
const MAX_MARKED = 300; // Each is a level of the tree, and a browser takes only so many.

/**
 * A branch is a chain of segments up to where it parts or has a mark. Its `tokens` include those
 * that were taken back on the way, which are `gone`. Its `logprob` is of all tokens up to its end
 * that were generated or picked, or null.
 */
export function branchesOf(forest) {
  const { kept, leaves } = whatStays(forest.top);
  const allMarked = [...kept].filter((segment) => segment.marks.size);
  const marked = new Set(foremost(allMarked, MAX_MARKED));
  const winning = withAncestors([...marked].filter((segment) => segment.isChosen));
  const shown = withAncestors([...foremost(leaves, MAX_LEAVES), ...winning]);
  const ends = new Set();
  const next = (segment) => segment.children.filter((child) => shown.has(child));
  let depth = 0;

  function branch(first, level, logprob) {
    depth = Math.max(depth, level);
    const tokens = [];
    let last = first;
    for (; ; [last] = next(last)) {
      for (const token of last.tokens) {
        token.gone = false;
        tokens.push(token);
        if (token.kind !== "append")
          logprob += token.logprob === undefined ? NaN : (token.logprob ?? -Infinity);
      }
      for (const child of last.children) if (!kept.has(child)) addGone(child, tokens);
      if (last.title || marked.has(last) || next(last).length !== 1) break;
    }
    ends.add(last);
    const children = next(last).map((child) => branch(child, level + 1, logprob));
    return { id: first.id, last, tokens, logprob, wins: winning.has(last), children };
  }

  const top = next(forest.top).map((segment) => branch(segment, 0, null));
  const omitted = leaves.filter((leaf) => !shown.has(leaf)).length;
  const omittedMarks = allMarked.filter((each) => shown.has(each) && !ends.has(each)).length;
  return { top, depth, omitted, omittedMarks };
}

/** Of too many, the chosen ones stay, and those that changed last. */
const foremost = (segments, count) =>
  segments.toSorted((a, b) => b.isChosen - a.isChosen || b.changed - a.changed).slice(0, count);

/** All but empty sequences, and what was taken back with no fork or mark on it. */
function whatStays(top) {
  const all = [...top.children];
  for (const segment of all) for (const child of segment.children) all.push(child);
  const kept = new Set();
  const leaves = [];
  for (const segment of all.toReversed()) {
    const isNeeded = segment.children.some((child) => kept.has(child));
    const isEmpty = !segment.tokens.length && !segment.children.length && !segment.title;
    if (isNeeded || segment.marks.size || !(segment.takenBack || isEmpty)) kept.add(segment);
    if (kept.has(segment) && !isNeeded) leaves.push(segment);
  }
  return { kept, leaves };
}

function withAncestors(segments) {
  const found = new Set();
  for (const segment of segments) {
    for (let at = segment; at && !found.has(at); at = at.parent) found.add(at);
  }
  return found;
}

function addGone(first, tokens) {
  for (let segment = first; segment; segment = segment.children.at(-1)) {
    for (const token of segment.tokens) {
      token.gone = true;
      tokens.push(token);
    }
  }
}
