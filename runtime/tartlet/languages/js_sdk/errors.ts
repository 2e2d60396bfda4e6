import { Error as HostError } from "tartlet:inferlet/runtime@1.1.0";

/** `kind` is one of those of the WIT's `error`, such as "invalid-argument" or "context-full". */
export class TartletError extends Error {
  readonly kind: string;

  constructor(kind: string, message: string) {
    super(message);
    this.name = "TartletError";
    this.kind = kind;
  }
}

/** Calls the host. */
export function call<T>(work: () => T): T {
  try {
    return work();
  } catch (error) {
    throw translate(error);
  }
}

/** The bindings throw the host's `error` as the `payload` of an error of their own. */
export function translate(thrown: unknown): unknown {
  const payload: unknown = (thrown as { payload?: unknown } | null)?.payload;
  if (!(payload instanceof HostError)) return thrown;
  const error = new TartletError(payload.kind(), payload.message());
  error.stack = (thrown as Error).stack;
  drop(payload);
  return error;
}

// The bindings use the same stand-in, where the engine has no such symbol.
export const DISPOSE: typeof Symbol.dispose = Symbol.dispose ?? Symbol.for("dispose");

export function drop(handle: Disposable): void {
  (handle as unknown as Record<symbol, () => void>)[DISPOSE]();
}
