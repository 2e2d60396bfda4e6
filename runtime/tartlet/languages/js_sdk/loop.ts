/** An event loop whose only way to block is the WIT's `wait`. */

import { wait } from "tartlet:inferlet/runtime@1.1.0";

const waiters = new Map<bigint, () => void>();
const early = new Set<bigint>(); // Tickets that were ready before anyone asked.
const timers = new Map<number, { due: number; fire: () => void }>();
const engineTimeout = globalThis.setTimeout;
let lastTimer = 0;

// These stand in for the engine's own timers, which would not fire while `wait` blocks.
export const setTimeout = timer(false);
export const setInterval = timer(true);
export const clearTimeout = (id: number): void => void timers.delete(id);
export const clearInterval = clearTimeout;

/** Resolves once `wait` has returned a ticket, such as one from a call of the WIT itself. */
export async function ready(ticket: bigint): Promise<void> {
  if (!early.delete(ticket)) await new Promise<void>((wake) => waiters.set(ticket, wake));
}

/** For work that has ended. Wakes whoever still waits for it. */
export function forget(ticket: bigint): void {
  early.delete(ticket);
  waiters.get(ticket)?.();
  waiters.delete(ticket);
}

export async function run<T>(main: () => Promise<T>): Promise<T> {
  Object.assign(globalThis, { setTimeout, setInterval, clearTimeout, clearInterval });
  let settled = false;
  const outcome = main().finally(() => (settled = true));
  outcome.catch(() => {});
  for (;;) {
    // Every branch that can go on does so first, and so their work shares a batch.
    await new Promise((resume) => engineTimeout(resume, 0));
    if (settled) return outcome;
    turn();
  }
}

function turn(): void {
  let next: [number, { due: number; fire: () => void }] | undefined;
  for (const entry of timers) if (!next || entry[1].due < next[1].due) next = entry;
  if (!next && !waiters.size) {
    throw new Error("deadlock: main awaits something that nothing will finish.");
  }
  for (const ticket of wait(next && Math.max(0, next[1].due - performance.now()) / 1000)) {
    if (waiters.has(ticket)) forget(ticket);
    else early.add(ticket);
  }
  if (next && next[1].due <= performance.now()) {
    timers.delete(next[0]);
    next[1].fire();
  }
}

function timer(repeats: boolean) {
  return (callback: (...values: unknown[]) => void, delay = 0, ...values: unknown[]): number => {
    const id = ++lastTimer;
    const arm = () => timers.set(id, { due: performance.now() + (Number(delay) || 0), fire });
    const fire = () => {
      if (repeats) arm();
      callback(...values);
    };
    arm();
    return id;
  };
}
