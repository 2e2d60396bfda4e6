import * as models from "tartlet:inferlet/models@1.1.0";
import { Tokenizer } from "tartlet:inferlet/tokenize@1.1.0";
import * as check from "./check";
import { call } from "./errors";

const opened = new Map<string | undefined, Model>();

/** A served model, with its tokenizer. */
export class Model {
  readonly name: string;
  readonly vocabSize: number;
  readonly contextLength: number;
  /** The tokens that end a reply. */
  readonly stopTokens: readonly number[];
  readonly _handle: models.Model;
  readonly _tokenizer: Tokenizer;
  readonly _bos: number | undefined;

  private constructor(handle: models.Model) {
    this._handle = handle;
    this._tokenizer = call(() => Tokenizer.open(handle));
    this._bos = handle.bosToken();
    this.name = handle.name();
    this.vocabSize = handle.vocabSize();
    this.contextLength = handle.contextLength();
    this.stopTokens = Object.freeze([...handle.stopTokens()]);
  }

  /** A model by its name, or the run's default. */
  static open(name?: string): Model {
    if (name !== undefined) check.text(name, "the model's name");
    const model = opened.get(name) ?? new Model(call(() => models.Model.open(name)));
    opened.set(name, model);
    return model;
  }

  /** The served models, the run's default first. */
  static names(): string[] {
    return models.names();
  }

  /** Adds no BOS token. Without `special`, the spelling of a special token stays text. */
  tokenize(text: string, special = true): number[] {
    return [...call(() => this._tokenizer.tokenize(check.text(text, "text"), special))];
  }

  /** The text of tokens, special ones included. Broken characters become U+FFFD. */
  detokenize(tokens: Iterable<number>): string {
    return call(() => this._tokenizer.detokenize(check.wholes(tokens, "tokens")));
  }

  _continue(text: string, special: boolean): number[] {
    return [...call(() => this._tokenizer.tokenizeContinuation(check.text(text, "text"), special))];
  }
}
