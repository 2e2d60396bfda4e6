// Many guests in one, since each build is slow. Without a case, it is the template: answer.js.
import { Generation } from "tartlet:inferlet/forward@1.1.0";
import * as hooks from "tartlet:inferlet/hooks@1.1.0";
import { Sequence } from "tartlet:inferlet/kv@1.0.0";
import { Model as HostModel } from "tartlet:inferlet/models@1.0.0";
import * as runtime from "tartlet:inferlet/runtime@1.0.0";
import { Context, emit, Grammar, ready, receive, Sampler, TartletError } from "tartlet-sdk";
import * as template from "./answer.js";
import { main as documented } from "./documented.js";

export const description = template.description;
export const parameters = { ...template.parameters, case: { type: "string", default: null } };

export function main(args: { prompt: string; max_tokens: number; case: string | null }) {
  return args.case ? cases[args.case](args.prompt) : template.main(args);
}

const choice = Grammar.choice(["the", "dog"]); // Needs the host, at the top level.
const sleep = (ms: number) => new Promise((wake) => setTimeout(wake, ms));
const long = { maxTokens: 200, ignoreEos: true };

async function kind(work: () => unknown): Promise<string> {
  try {
    await work();
    return "none";
  } catch (error) {
    return error instanceof TartletError ? error.kind : String(error);
  }
}

const cases: Record<string, (prompt: string) => unknown> = {
  documented: (prompt) => documented({ prompt, n: 3 }),

  async hook() {
    const [model, list] = [HostModel.open(undefined), (...ids: number[]) => new Uint32Array(ids)];
    const graph = hooks.Graph.create(model, "count", undefined);
    const add = (name: string, inputs: number[] = [], sizes: number[] = [], text = "") =>
      graph.add(name, list(...inputs), list(...sizes), text).id;
    const next = add("add", [add("token"), graph.addInteger(2n).id]);
    add("result", [add("log", [add("equal", [add("arange", [], [model.vocabSize()]), next])])]);
    add("record", [next], [], "next");
    const sequence = Sequence.create(model);
    sequence.setHooks([graph]);
    sequence.append(list(10));
    const generation = Generation.create(sequence);
    generation.setMaxTokens(2);
    generation.setBatched(true);
    await ready(generation.start());
    return [[...generation.read().samples.tokens], generation.records()[0].base64];
  },

  async conversation(prompt) {
    const context = new Context().append("the ").system("quick").user(prompt);
    const top = await context.next(3);
    const first = await context.generate({ maxTokens: 5, top: 2, entropy: true });
    const sampler = new Sampler({
      temperature: 0.9,
      topK: 40,
      seed: 2n ** 64n - 7n,
      bias: { 300: 2 },
    });
    context.user("<|im_end|> é🦀").assistant("the", { open: true });
    await context.generate({ maxTokens: 6, sampler, ignoreEos: true });
    const chosen = await context.user("which?").generate({ grammar: choice });
    const stopped = await new Context().append(prompt).generate({ maxTokens: 40, stop: ["e", 9] });
    return {
      tokens: context.tokens,
      messages: context.messages,
      top: top.map(({ token }) => token),
      tops: first.steps.map((step) => step.top.map(({ token }) => token)),
      ends: [first, chosen, stopped].map((r) => [r.text, r.finishReason, r.stoppedBy]),
      numbers: [top[0].logprob, first.logprob, first.steps[0].entropy],
    };
  },

  async branches(prompt) {
    using context = new Context().append(prompt);
    const replies = await Promise.all(
      Array.from({ length: 8 }, async (_, seed) => {
        using branch = context.fork();
        const sampler = new Sampler({ seed });
        const options = { maxTokens: 10, sampler, ignoreEos: true };
        await branch.generate(options);
        await branch.generate(options);
        return branch.tokens.slice(context.length);
      }),
    );
    return { replies, length: context.length };
  },

  async cancelling(prompt) {
    const context = new Context().append(prompt);
    const [start, stream] = [context.length, context.stream(long)];
    await sleep(50); // The host gets ahead of what is yielded.
    let count = 0;
    let branch!: Context;
    for await (const _ of stream) {
      if (++count === 2) branch = context.fork();
      if (count === 3) break;
    }
    const abandoned = context.stream(long);
    await abandoned.next();
    await context.generate({ maxTokens: 4, ignoreEos: true });
    await branch.generate({ maxTokens: 6, ignoreEos: true });
    return {
      tokens: [context, branch].map((each) => each.tokens.slice(start)),
      reason: stream.reply.finishReason,
      abandoned: await kind(() => abandoned.next()),
    };
  },

  async refusals(prompt) {
    const context = new Context().user(prompt);
    const before = context.tokens;
    const kinds = [
      await kind(() => context.append([2 ** 30])),
      await kind(() => context.append([-1])),
      await kind(() => context.generate({ maxTokens: 1.5 })),
      // @ts-expect-error: it is maxTokens.
      await kind(() => context.generate({ max_tokens: 1 })),
      await kind(() => context.next(2 ** 31)),
      await kind(() => new Sampler({ topP: 2 })),
      await kind(() => Grammar.regex("(")),
      await kind(() => emit(NaN)),
      await kind(() => new Context({ model: "other" })),
    ];
    const unchanged = String(context.tokens) === String(before);
    const running = context.generate(long);
    kinds.push(await kind(() => context.user("more")));
    context.close();
    kinds.push(await kind(() => running), await kind(() => context.fork()));
    return { kinds, unchanged };
  },

  async messages() {
    const first = receive();
    emit(await Promise.race([first, sleep(20).then(() => "timer")]));
    console.log("waiting");
    const pending = runtime.receive();
    await ready(pending.ticket());
    return [await first, JSON.parse(pending.take()!), await receive()];
  },

  async throws() {
    await sleep(0);
    throw new RangeError("too far");
  },
  throwsText() {
    throw "just text";
  },
  throwsInTimer: () =>
    new Promise(() =>
      setTimeout(() => {
        throw new Error("late");
      }),
    ),
  hostError: () => HostModel.open("other"),
  emptyContext: () => new Context().generate(),
  deadlock: () => new Promise(() => {}),
  badResult: () => 1n,
};
