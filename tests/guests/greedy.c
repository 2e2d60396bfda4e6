// Greedy decoding on the generated bindings, once by `pass` and once by `generation`.
#include <inferlet.h>
#include <math.h>

enum { STEPS = 8 };
static char json[1024];
static size_t written;

static void put_tokens(wit_list_u32_t tokens) {
  for (size_t i = 0; i < tokens.len; i++)
    written += sprintf(json + written, "%c%u", written ? ',' : '[', tokens.ptr[i]);
}

#define TRY(call)                                    \
  if (!(call)) {                                     \
    failure->kind = runtime_error_kind(error);       \
    failure->message = runtime_error_message(error); \
    return false;                                    \
  }

// `args` is {"fault": N}, for the tests of what the host refuses.
bool inferlet_run(wit_string_t args, wit_string_t *result, runtime_failure_t *failure) {
  int fault = 0;
  sscanf(args.ptr, "{\"fault\": %d", &fault);
  runtime_error_t error;
  models_model_t model;
  tokenize_tokenizer_t tokenizer;
  wit_list_u32_t input;
  wit_list_string_t names = models_names();
  TRY(models_model_open(&names.ptr[0], &model, &error));
  wit_list_string_free(names);
  TRY(tokenize_tokenizer_open(model, &tokenizer, &error));
  TRY(tokenize_tokenizer_tokenize(tokenizer, wit_string("the quick dog"), true, &input, &error));
  tokenize_tokenizer_drop(tokenizer);
  printf("%u tokens, no line end", models_model_vocab_size(model));
  if (fault == 1) input.ptr[0] = UINT32_MAX;
  if (fault == 3) tokenize_tokenizer_tokenize(tokenizer, wit_string("gone"), true, &input, &error);

  kv_sequence_t sequence, branch;
  TRY(kv_sequence_create(model, &sequence, &error));
  TRY(kv_sequence_append(sequence, input, &error));
  TRY(kv_sequence_fork(sequence, &branch, &error));

  sampling_sampler_t sampler;
  forward_pass_t pass;
  uint64_t ticket;
  TRY(sampling_sampler_create(&sampler, &error));
  TRY(sampling_sampler_set_temperature(sampler, fault == 2 ? NAN : 0, &error));
  TRY(forward_pass_create(sequence, &pass, &error));
  forward_pass_set_sampler(pass, &sampler);
  forward_samples_t samples = {0};
  for (int step = 0; step < STEPS; step++) {  // Three host calls for each token.
    TRY(forward_pass_start(pass, samples.tokens, &ticket, &error));
    if (runtime_wait(&(double){600}).ptr[0] != ticket) abort();
    TRY(forward_pass_samples(pass, &samples, &error));
    put_tokens(samples.tokens);
  }

  if (fault == 4) {  // No fault: a hook that prefers the token after the last one.
    hooks_graph_t graph;
    hooks_value_t token, all, one, next, best;
    uint32_t size = models_model_vocab_size(model);
    wit_list_u32_t none = {0};
    wit_string_t empty = wit_string("");
#define IDS(...) (wit_list_u32_t){(uint32_t[]){__VA_ARGS__}, sizeof((uint32_t[]){__VA_ARGS__}) / 4}
#define NODE(name, inputs, sizes, out) \
  TRY(hooks_graph_add(graph, wit_string(name), inputs, sizes, empty, &out, &error))
    TRY(hooks_graph_create(model, wit_string("count"), NULL, &graph, &error));
    TRY(hooks_graph_add_integer(graph, -1, &one, &error));
    NODE("token", none, none, token);
    NODE("arange", none, IDS(size), all);
    NODE("subtract", IDS(token.id, one.id), none, next);
    NODE("equal", IDS(all.id, next.id), none, best);
    NODE("log", IDS(best.id), none, best);
    NODE("result", IDS(best.id), none, best);
    TRY(kv_sequence_set_hooks(branch, (wit_list_hooks_graph_t){&graph, 1}, &error));
  }

  forward_generation_t generation;
  TRY(forward_generation_create(branch, &generation, &error));
  forward_generation_set_max_tokens(generation, STEPS);
  TRY(forward_generation_start(generation, &ticket, &error));
  for (forward_steps_t steps = {0}; !steps.finished; put_tokens(steps.samples.tokens)) {
    runtime_wait(NULL);
    TRY(forward_generation_read(generation, &steps, &error));
  }
  wit_option_string_t reason = forward_generation_finish_reason(generation);
  if (!reason.is_some || strcmp(reason.value.ptr, "length")) abort();
  *result = wit_string(strcat(json, "]"));
  return true;
}

bool inferlet_describe(wit_string_t *result, runtime_failure_t *failure) {
  *result = wit_string(
      "{\"summary\": \"Greedy decoding in C.\","
      " \"parameters\": {\"properties\": {\"fault\": {\"type\": \"integer\"}}}}");
  return true;
}
