/* As much of JSON as a plan's header needs. Strings are decoded in place, and nothing is allocated.
 *
 * After a mistake, `failed` stays set, and every read gives nothing. */
#ifndef KIME_JSON_H
#define KIME_JSON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
  char *start;
  size_t length;
} Text;

typedef struct {
  char *next, *end;
  bool failed;
  bool just_opened; /* so no comma comes next */
} Json;

Json kime_json_over(Text text);
/* Takes the '{' or '[' that must come next. */
void kime_json_open(Json *json, char bracket);
/* Whether the open object or array goes on. If not, they take its closing bracket. */
bool kime_json_member(Json *json, Text *name);
bool kime_json_element(Json *json);
Text kime_json_string(Json *json);
uint64_t kime_json_count(Json *json);
/* Passes over a value, checking only that it ends. It gives the value's text. */
Text kime_json_skip(Json *json);
/* Whether all of the text was read, with no mistake. */
bool kime_json_ended(Json *json);

bool kime_text_is(Text text, const char *wanted);

#endif
