// A guest with no SDK and no libc: greedy decoding, once by `pass` and once by `generation`.
// It calls the imports as the Canonical ABI lays them out.
#include <stddef.h>
#include <stdint.h>

#define IMPORT(interface, name) \
  __attribute__((import_module("tartlet:inferlet/" interface "@1.0.0"), import_name(name)))
#define EXPORT(name) __attribute__((export_name(name)))

typedef uint32_t handle;
typedef struct { uint32_t *items, count; } list;
typedef struct { const char *text; uint32_t size; } string;
typedef struct { uint8_t failed; union { handle value, error; list first; string text; uint32_t room[9]; }; } result;
typedef struct { uint8_t failed; union { uint64_t ticket; handle error; }; } ticket_result;
typedef struct { uint8_t failed; string parts[3]; } outcome;

IMPORT("runtime", "wait") void wait(int has_timeout, double timeout, list *);
IMPORT("runtime", "[method]error.kind") void error_kind(handle, string *);
IMPORT("runtime", "[method]error.message") void error_message(handle, string *);
IMPORT("models", "[static]model.open") void model_open(int has_name, char *, size_t, result *);
IMPORT("tokenize", "[static]tokenizer.open") void tokenizer_open(handle, result *);
IMPORT("tokenize", "[method]tokenizer.tokenize") void tokenize(handle, const char *, size_t, int, result *);
IMPORT("tokenize", "[resource-drop]tokenizer") void tokenizer_drop(handle);
IMPORT("kv", "[static]sequence.create") void sequence_create(handle, result *);
IMPORT("kv", "[method]sequence.append") void append(handle, uint32_t *, size_t, result *);
IMPORT("kv", "[method]sequence.fork") void sequence_fork(handle, result *);
IMPORT("sampling", "[static]sampler.create") void sampler_create(result *);
IMPORT("sampling", "[method]sampler.set-temperature") void set_temperature(handle, double, result *);
IMPORT("forward", "[static]pass.create") void pass_create(handle, result *);
IMPORT("forward", "[method]pass.set-sampler") void set_sampler(handle, int has_sampler, handle);
IMPORT("forward", "[method]pass.start") void pass_start(handle, uint32_t *, size_t, ticket_result *);
IMPORT("forward", "[method]pass.samples") void pass_samples(handle, result *);
IMPORT("forward", "[static]generation.create") void generation_create(handle, result *);
IMPORT("forward", "[method]generation.set-max-tokens") void set_max_tokens(handle, uint32_t);
IMPORT("forward", "[method]generation.start") void generation_start(handle, ticket_result *);
IMPORT("forward", "[method]generation.read") void generation_read(handle, result *);

enum { STEPS = 8 };
static _Alignas(8) char heap[1 << 16];
static char json[1024];
static size_t used, written;
static outcome answer;

EXPORT("cabi_realloc") void *allocate(char *old, size_t old_size, size_t align, size_t size) {
  char *block = heap + used;
  used += (size + 7) & ~7;
  for (size_t i = 0; i < old_size && i < size; i++) block[i] = old[i];
  return block;
}

static void put_number(uint32_t number) {
  if (number > 9) put_number(number / 10);
  json[written++] = '0' + number % 10;
}

static void put_tokens(list tokens) {
  for (uint32_t i = 0; i < tokens.count; i++) {
    json[written] = written ? ',' : '[';
    written++;
    put_number(tokens.items[i]);
  }
}

static outcome *fail(handle error) {
  answer.failed = 1;
  error_kind(error, &answer.parts[0]);
  error_message(error, &answer.parts[1]);
  return &answer;
}

#define TRY(outcome, call) call; if (outcome.failed) return fail(outcome.error)

// `args` is {"fault": N}, for the tests of what the host refuses.
EXPORT("run") outcome *run(const char *args, size_t size) {
  char fault = size > 2 ? args[size - 2] : '0';
  result r;
  ticket_result started;
  list ready;
  TRY(r, model_open(0, 0, 0, &r));
  handle model = r.value;
  TRY(r, tokenizer_open(model, &r));
  handle tokenizer = r.value;
  TRY(r, tokenize(tokenizer, "the quick dog", 13, 1, &r));
  list input = r.first;
  tokenizer_drop(tokenizer);
  if (fault == '1') input.items[0] = UINT32_MAX;
  if (fault == '3') tokenize(tokenizer, "dropped", 7, 1, &r);

  TRY(r, sequence_create(model, &r));
  handle sequence = r.value;
  TRY(r, append(sequence, input.items, input.count, &r));
  TRY(r, sequence_fork(sequence, &r));
  handle branch = r.value;

  TRY(r, sampler_create(&r));
  handle sampler = r.value;
  TRY(r, set_temperature(sampler, fault == '2' ? __builtin_nan("") : 0, &r));
  TRY(r, pass_create(sequence, &r));
  handle pass = r.value;
  set_sampler(pass, 1, sampler);
  input.count = 0;
  for (int step = 0; step < STEPS; step++) {  // Three host calls for each token.
    TRY(started, pass_start(pass, input.items, input.count, &started));
    wait(0, 0, &ready);
    TRY(r, pass_samples(pass, &r));
    put_tokens(input = r.first);
  }

  TRY(r, generation_create(branch, &r));
  handle generation = r.value;
  set_max_tokens(generation, STEPS);
  TRY(started, generation_start(generation, &started));
  do {
    wait(0, 0, &ready);
    TRY(r, generation_read(generation, &r));
    put_tokens(r.first);
  } while (!(uint8_t)r.room[8]);  // steps.finished, after four lists.
  json[written++] = ']';
  answer.parts[0] = (string){json, written};
  return &answer;
}

EXPORT("describe") outcome *describe(void) {
  static const char text[] =
      "{\"summary\": \"Greedy decoding in C.\","
      " \"parameters\": {\"properties\": {\"fault\": {\"type\": \"integer\"}}}}";
  answer.parts[0] = (string){text, sizeof text - 1};
  return &answer;
}
