#include "json.h"

#include <string.h>

Json kime_json_over(Text text) { return (Json){.next = text.start, .end = text.start + text.length}; }

bool kime_text_is(Text text, const char *wanted) {
  return text.start && text.length == strlen(wanted) && !memcmp(text.start, wanted, text.length);
}

static void give_up(Json *json) {
  json->failed = true;
  json->next = json->end;
}

/* The next character, or NUL at the end. */
static char take(Json *json) {
  if (json->next < json->end) return *json->next++;
  give_up(json);
  return 0;
}

/* The same after any spaces, without taking it. */
static char peek(Json *json) {
  while (json->next < json->end && memchr(" \t\r\n", *json->next, 4)) json->next++;
  return json->next < json->end ? *json->next : 0;
}

static void expect(Json *json, char wanted) {
  if (peek(json) == wanted) json->next++;
  else give_up(json);
}

void kime_json_open(Json *json, char bracket) {
  expect(json, bracket);
  json->just_opened = true;
}

static bool goes_on(Json *json, char closing) {
  const bool is_first = json->just_opened;
  json->just_opened = false;
  if (peek(json) == closing) {
    json->next++;
    return false;
  }
  if (!is_first) expect(json, ',');
  return !json->failed;
}

bool kime_json_element(Json *json) { return goes_on(json, ']'); }

bool kime_json_member(Json *json, Text *name) {
  if (!goes_on(json, '}')) return false;
  *name = kime_json_string(json);
  expect(json, ':');
  return !json->failed;
}

static uint32_t four_hex_digits(Json *json) {
  uint32_t unit = 0;
  for (int i = 0; i < 4; i++) {
    const char digit = take(json), lower = (char)(digit | 0x20);
    if (digit >= '0' && digit <= '9') unit = unit << 4 | (uint32_t)(digit - '0');
    else if (lower >= 'a' && lower <= 'f') unit = unit << 4 | (uint32_t)(lower - 'a' + 10);
    else give_up(json);
  }
  return unit;
}

/* After "\u". Two escapes that are a pair of surrogates make one. */
static uint32_t code_point(Json *json) {
  const uint32_t high = four_hex_digits(json);
  if (high >> 10 != 0xd800 >> 10 || json->end - json->next < 6 || memcmp(json->next, "\\u", 2)) return high;
  Json ahead = *json;
  ahead.next += 2;
  const uint32_t low = four_hex_digits(&ahead);
  if (ahead.failed || low >> 10 != 0xdc00 >> 10) return high;
  *json = ahead;
  return 0x10000 + ((high & 0x3ff) << 10 | (low & 0x3ff));
}

static char *put_utf8(char *out, uint32_t point) {
  static const unsigned char leads[] = {0, 0xc0, 0xe0, 0xf0};
  int following = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
  *out++ = (char)(leads[following] | point >> 6 * following);
  while (following--) *out++ = (char)(0x80 | (point >> 6 * following & 0x3f));
  return out;
}

/* No escape is shorter than what it stands for, so writing never overtakes reading. */
Text kime_json_string(Json *json) {
  static const char escapes[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
  expect(json, '"');
  char *const start = json->next, *out = start;
  for (char letter; (letter = take(json)) != '"' && !json->failed;) {
    if (letter != '\\') {
      if ((unsigned char)letter < ' ') give_up(json);
      else *out++ = letter;
    } else if ((letter = take(json)) == 'u') {
      const uint32_t point = code_point(json);
      if (!json->failed) out = put_utf8(out, point);
    } else {
      const char *escape = memchr(escapes, letter, sizeof escapes - 1);
      if (escape) *out++ = meanings[escape - escapes];
      else give_up(json);
    }
  }
  return (Text){start, json->failed ? 0 : (size_t)(out - start)};
}

uint64_t kime_json_count(Json *json) {
  const char first = peek(json);
  if (first < '0' || first > '9') give_up(json);
  uint64_t count = 0;
  while (json->next < json->end && *json->next >= '0' && *json->next <= '9') {
    count = 10 * count + (uint64_t)(*json->next++ - '0');
    if (count >> 56) give_up(json);
  }
  return json->failed ? 0 : count;
}

static void skip_string(Json *json) {
  for (char letter; (letter = take(json)) != '"' && !json->failed;)
    if (letter == '\\') take(json);
}

Text kime_json_skip(Json *json) {
  peek(json);
  char *const start = json->next;
  for (size_t depth = 0; depth || !memchr(",]}", peek(json), 3);) {
    const char letter = take(json);
    if (json->failed) break;
    if (letter == '"') skip_string(json);
    else if (letter == '{' || letter == '[') depth++;
    else if (letter == '}' || letter == ']') depth--;
  }
  if (json->next == start) give_up(json);
  return (Text){start, (size_t)(json->next - start)};
}

bool kime_json_ended(Json *json) {
  peek(json);
  return !json->failed && json->next == json->end;
}
