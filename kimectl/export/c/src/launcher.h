/* A step with its arguments as the driver takes them, ready for a stream or a graph. */
#ifndef KIME_LAUNCHER_H
#define KIME_LAUNCHER_H

#include "binding.h"
#include "driver.h"

typedef struct {
  CUtensorMap encoded;
  MapLayout layout; /* what `encoded` was made from */
  uint64_t word;
} Cell;

typedef struct {
  const Step *step;
  Geometry geometry;
  Cell *cells;
  void **arguments;
} Launcher;

/* With room for so many arguments. It can be destroyed even if this fails. */
kime_status kime_launcher_create(Launcher *launcher, int32_t capacity);
void kime_launcher_destroy(Launcher *launcher);

/* It encodes only the tensor maps that differ from those that it holds. */
kime_status kime_launcher_bind(Launcher *launcher, const Step *step, const Frame *frame);
/* For when nothing but the caller's addresses has changed. */
kime_status kime_launcher_move(Launcher *launcher, const Frame *frame);

/* `functions` has one for each of the program's kernels. */
kime_status kime_launcher_run(const Launcher *launcher, const CUfunction *functions, CUstream stream, bool may_overlap);
/* Adds it after the node `*last`, if there is one, and makes it the last. */
kime_status kime_launcher_append(const Launcher *launcher, const CUfunction *functions, CUgraph graph,
                                 CUgraphNode *last, bool may_overlap);
/* Puts it in that node's place, for the graph's later launches. */
kime_status kime_launcher_replace(const Launcher *launcher, const CUfunction *functions, CUgraphExec graph,
                                  CUgraphNode node);

#endif
