#include "launcher.h"

#include <stdlib.h>
#include <string.h>

enum { NOWHERE = 256 }; /* for an empty tensor, which has no address and is never loaded; the driver refuses 0 */

kime_status kime_launcher_create(Launcher *launcher, int32_t capacity) {
  const size_t count = capacity ? (size_t)capacity : 1;
  *launcher = (Launcher){.cells = aligned_alloc(_Alignof(Cell), count * sizeof(Cell)),
                         .arguments = calloc(count, sizeof(void *))};
  if (!launcher->cells || !launcher->arguments) return kime_no_host_memory();
  memset(launcher->cells, 0, count * sizeof(Cell));
  return KIME_OK;
}

void kime_launcher_destroy(Launcher *launcher) {
  free(launcher->cells);
  free(launcher->arguments);
}

static CUtensorMapDataType element_type(const MapForm *form) {
  if (form->tf32) return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  switch (form->element_bytes) {
    case 1: return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case 2: return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case 4: return CU_TENSOR_MAP_DATA_TYPE_UINT32;
    default: return CU_TENSOR_MAP_DATA_TYPE_UINT64;
  }
}

static CUtensorMapSwizzle swizzle_mode(const MapForm *form) {
  switch (form->swizzle) {
    case 32: return CU_TENSOR_MAP_SWIZZLE_32B;
    case 64: return CU_TENSOR_MAP_SWIZZLE_64B;
    case 128: return CU_TENSOR_MAP_SWIZZLE_128B;
    default: return CU_TENSOR_MAP_SWIZZLE_NONE;
  }
}

static CUresult encode(const MapLayout *map, CUtensorMap *encoded) {
  const MapForm *form = &map->form;
  void *address = (void *)(uintptr_t)(map->address ? map->address : NOWHERE);
  const CUresult result =
      form->im2col ? kime_driver.cuTensorMapEncodeIm2col(
                         encoded, element_type(form), (uint32_t)form->rank, address, map->extents, map->strides,
                         form->lower, form->upper, map->box[0], map->box[1], form->steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                         swizzle_mode(form), CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
                   : kime_driver.cuTensorMapEncodeTiled(
                         encoded, element_type(form), (uint32_t)form->rank, address, map->extents, map->strides,
                         map->box, form->steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_mode(form),
                         CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  double bytes = form->element_bytes;
  for (int32_t axis = 0; axis < form->rank; axis++) bytes *= (double)map->extents[axis];
  /* Drivers up to 13.1 set bit 85, which is unsafe for tensors under 128 KiB. */
  if (kime_driver.release <= 13010 && bytes < (128 << 10)) encoded->opaque[1] &= ~((uint64_t)1 << (85 - 64));
  return result;
}

static kime_status fill(Launcher *launcher, int32_t index, const Frame *frame) {
  const Step *step = launcher->step;
  const Argument *argument = &step->launch->arguments[index];
  Cell *cell = &launcher->cells[index];
  if (argument->kind != ARG_MAP) {
    launcher->arguments[index] = &cell->word;
    return kime_bind_word(step, argument, frame, &cell->word);
  }
  launcher->arguments[index] = &cell->encoded;
  MapLayout layout;
  TRY(kime_bind_map(step, argument, frame, &layout));
  if (!memcmp(&layout, &cell->layout, sizeof layout)) return KIME_OK;
  cell->layout.form.rank = 0; /* so it matches nothing if encoding fails */
  TRY(checked(encode(&layout, &cell->encoded), "encoding a tensor map of", step->line));
  cell->layout = layout;
  return KIME_OK;
}

kime_status kime_launcher_bind(Launcher *launcher, const Step *step, const Frame *frame) {
  launcher->step = step;
  TRY(kime_bind_geometry(step, frame, &launcher->geometry));
  if (launcher->geometry.is_empty) return KIME_OK;
  for (int32_t i = 0; i < step->launch->argument_count; i++) TRY(fill(launcher, i, frame));
  return KIME_OK;
}

kime_status kime_launcher_move(Launcher *launcher, const Frame *frame) {
  const Step *step = launcher->step;
  if (launcher->geometry.is_empty) return KIME_OK;
  for (int32_t i = 0; i < step->launch->argument_count; i++)
    if (kime_follows_caller(step, &step->launch->arguments[i])) TRY(fill(launcher, i, frame));
  return KIME_OK;
}

static bool has_clusters(const Geometry *geometry) {
  return geometry->cluster[0] > 1 || geometry->cluster[1] > 1 || geometry->cluster[2] > 1;
}

static CUlaunchAttributeValue cluster_sides(const Geometry *geometry) {
  CUlaunchAttributeValue value;
  memset(&value, 0, sizeof value);
  value.clusterDim.x = geometry->cluster[0];
  value.clusterDim.y = geometry->cluster[1];
  value.clusterDim.z = geometry->cluster[2];
  return value;
}

/* A launch's configuration and a graph's kernel node spell these alike. */
#define GEOMETRY_FIELDS(geometry)                                                                           \
  .gridDimX = (geometry)->grid[0], .gridDimY = (geometry)->grid[1], .gridDimZ = (geometry)->grid[2],        \
  .blockDimX = (geometry)->block[0], .blockDimY = (geometry)->block[1], .blockDimZ = (geometry)->block[2], \
  .sharedMemBytes = (geometry)->shared_bytes

kime_status kime_launcher_run(const Launcher *launcher, const CUfunction *functions, CUstream stream,
                              bool may_overlap) {
  const Geometry *geometry = &launcher->geometry;
  const Launch *launch = launcher->step->launch;
  if (geometry->is_empty) return KIME_OK;
  CUlaunchAttribute attributes[2];
  memset(attributes, 0, sizeof attributes);
  unsigned count = 0;
  if (may_overlap && launch->overlap) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (has_clusters(geometry)) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value = cluster_sides(geometry);
  }
  const CUlaunchConfig config = {GEOMETRY_FIELDS(geometry), .hStream = stream, .attrs = count ? attributes : NULL,
                                 .numAttrs = count};
  return checked(kime_driver.cuLaunchKernelEx(&config, functions[launch->kernel], launcher->arguments, NULL),
                 "launching", launcher->step->line);
}

static CUDA_KERNEL_NODE_PARAMS node_parameters(const Launcher *launcher, const CUfunction *functions) {
  return (CUDA_KERNEL_NODE_PARAMS){.func = functions[launcher->step->launch->kernel],
                                   GEOMETRY_FIELDS(&launcher->geometry), .kernelParams = launcher->arguments};
}

kime_status kime_launcher_replace(const Launcher *launcher, const CUfunction *functions, CUgraphExec graph,
                                  CUgraphNode node) {
  const CUDA_KERNEL_NODE_PARAMS parameters = node_parameters(launcher, functions);
  return checked(kime_driver.cuGraphExecKernelNodeSetParams(graph, node, &parameters), "binding", launcher->step->line);
}

kime_status kime_launcher_append(const Launcher *launcher, const CUfunction *functions, CUgraph graph,
                                 CUgraphNode *last, bool may_overlap) {
  const Geometry *geometry = &launcher->geometry;
  const Launch *launch = launcher->step->launch;
  if (geometry->is_empty) return KIME_OK;
  const CUDA_KERNEL_NODE_PARAMS parameters = node_parameters(launcher, functions);
  CUgraphNode node;
  TRY(checked(kime_driver.cuGraphAddKernelNode(&node, graph, NULL, 0, &parameters), "adding to a graph",
              launcher->step->line));
  if (has_clusters(geometry)) {
    const CUlaunchAttributeValue value = cluster_sides(geometry);
    TRY(DRIVER(cuGraphKernelNodeSetAttribute, node, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &value));
  }
  if (*last) {
    CUgraphEdgeData edge = {0};
    if (may_overlap && launch->overlap) {
      edge.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
      edge.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
    }
    TRY(DRIVER(cuGraphAddDependencies, graph, last, &node, &edge, 1));
  }
  *last = node;
  return KIME_OK;
}
