#include "errors.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[1024];

const char *kime_last_error(void) { return message; }

kime_status kime_fail(kime_status status, const char *format, ...) {
  char text[sizeof message]; /* an argument may be the last message */
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  /* Names come from files, and messages go to terminals and logs. */
  for (char *letter = text; *letter; letter++)
    if ((unsigned char)*letter < ' ' || *letter == 0x7f) *letter = '?';
  strcpy(message, text);
  return status;
}

kime_status kime_no_host_memory(void) { return kime_fail(KIME_OUT_OF_MEMORY, "out of host memory"); }
