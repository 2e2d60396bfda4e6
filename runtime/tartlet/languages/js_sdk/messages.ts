/** The conversation with the client. */

import * as runtime from "tartlet:inferlet/runtime@1.1.0";
import * as check from "./check";
import { call, drop } from "./errors";
import { forget, ready } from "./loop";

/** Streams a JSON value to the client. The command line prints a string as it is. */
export function emit(value: unknown): void {
  call(() => runtime.emit(check.json(value, "what is emitted")));
}

/** The client's next message, or null once it has closed its side. */
export async function receive<T = unknown>(): Promise<T | null> {
  const pending = call(runtime.receive);
  const ticket = pending.ticket();
  try {
    await ready(ticket);
    return JSON.parse(call(() => pending.take()) ?? "null");
  } finally {
    drop(pending);
    forget(ticket);
  }
}
