// The time in which a run had work for the model, from its trace events.

export class Stopwatch {
  seconds = 0;
  #works = new Map(); // How many are under way, by run.
  #time = 0;
  #waits = false;

  add(outer) {
    const { event } = outer.event === "child" ? outer.value : outer;
    const isBusy = [...this.#works.values()].some(Boolean);
    if (isBusy && !this.#waits) this.seconds += Math.max(0, outer.time - this.#time);
    this.#time = Math.max(this.#time, outer.time);
    this.#waits = outer.event === "receive";
    const works = this.#works.get(outer.run) ?? 0;
    if (event === "begin") this.#works.set(outer.run, works + 1);
    else if (event === "end") this.#works.set(outer.run, works - 1);
    else if (event === "exit") this.#works.delete(outer.run);
  }

  /** A stream that nobody reads pauses, so the time since the last event was spent waiting. */
  noteInput() {
    this.#waits = true;
  }
}
