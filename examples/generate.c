/* generate MODEL TOKEN: prints the token ids that follow one, with no Python. */
#include <foveal/engine.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static bool print_token(const foveal_progress* progress, void* stream) {
  /* False cancels. */
  return progress->token < 0 || fprintf(stream, "%" PRId64 "\n", progress->token) > 0;
}

#ifdef _WIN32
#include <windows.h>

/* foveal's paths and messages are UTF-8. Those of main() and of the console are not. */
static void use_utf8(char** arguments) {
  static char path[4096];
  int count = 0;
  wchar_t** wide = CommandLineToArgvW(GetCommandLineW(), &count);
  WideCharToMultiByte(CP_UTF8, 0, wide[1], -1, path, sizeof(path) - 1, NULL, NULL);
  LocalFree(wide);
  arguments[1] = path;
  SetConsoleOutputCP(CP_UTF8);
}
#endif

int main(int count, char** arguments) {
  if (count != 3) {
    fputs("usage: generate MODEL TOKEN\n", stderr);
    return 1;
  }
#ifdef _WIN32
  use_utf8(arguments);
#endif
  const int64_t token = strtoll(arguments[2], NULL, 10);
  const foveal_generation generation = {
      .size = sizeof(generation), .prompt = &token, .prompt_count = 1, .max_tokens = 32};
  foveal_engine* engine = NULL;
  const bool done =
      foveal_engine_create(arguments[1], NULL, &engine) == FOVEAL_OK &&
      foveal_engine_generate(engine, &generation, print_token, stdout, NULL) == FOVEAL_OK;
  if (!done) fprintf(stderr, "%s\n", foveal_last_error());
  foveal_engine_destroy(engine);
  return done ? 0 : 1;
}
