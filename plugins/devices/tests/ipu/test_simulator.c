/* Timings worked out by hand, each error, and random programs for the sanitizers to watch. */
#include <assert.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "simulator.h"

static const IpuMachine machine = {2, 4, {4, 10}, {2, 100}, {1, 1000}, {1, 500}, 7};
static IpuRecord records[16];
static IpuTile tiles[8];
static IpuEvent events[16];
static IpuResult result = {.records = records, .tiles = tiles, .events = events,
                           .event_capacity = 16};

#define RUN(...)                                            \
    ipu_simulate(&machine, (IpuInstruction[]){__VA_ARGS__}, \
                 sizeof((IpuInstruction[]){__VA_ARGS__}) / sizeof(IpuInstruction), &result)
#define WORK(on, cycles) {.kind = IPU_SUPERSTEP, .ipu = on, .work = {0, cycles, cycles}}
#define BLOCK(what, on, length, times) {.kind = what, .ipu = on, .other = length, .count = times}

static void test_time(void) {
    /* Tiles that exchange nothing do not wait for each other. */
    assert(!RUN(WORK(0, 50), {.kind = IPU_SUPERSTEP, .work = {1, 30, 30}}) && result.cycles == 50);
    assert(!RUN(WORK(0, 50), {.kind = IPU_SUPERSTEP, .work = {1, 30, 30}, .sent = {0, 8, 8},
                              .received = {1, 40, 40}}));
    assert(result.cycles == 50 + 10 + 10 + 30 && records[1].exchange == 10);
    assert(!RUN(WORK(0, 5), {.kind = IPU_LINK, .other = 1, .count = 20}, WORK(1, 3)));
    assert(result.cycles == 5 + 10 + 110 + 3);
    assert(!RUN({.kind = IPU_COLLECTIVE, .other = 6, .count = 20}) && result.cycles == 670);
    assert(!RUN({.kind = IPU_REMOTE, .count = 20}) && result.cycles == 530);
    assert(!RUN({.kind = IPU_HOST, .count = 20}, WORK(0, 2000)) && result.cycles == 3030);
    assert(!RUN({.kind = IPU_HOST, .other = 1, .count = 20}, WORK(0, 2000)));
    assert(result.cycles == 2000);
    assert(!RUN(BLOCK(IPU_REPEAT, -1, 2, 5), BLOCK(IPU_REPEAT, 0, 1, 3), WORK(0, 2)));
    assert(result.cycles == 30 && records[2].compute == 30);
    assert(!RUN(BLOCK(IPU_PIPELINE, -1, 4, 100), BLOCK(IPU_STAGE, 0, 1, 0), WORK(0, 20),
                BLOCK(IPU_STAGE, 1, 1, 0), WORK(1, 30)));
    assert(result.cycles == 20 + 100 * 30 + 101 * 10 && result.event_count == 4);
}

static void test_memory(void) {
    assert(!RUN({.kind = IPU_RESERVE, .work = {0, 5, 20}},
                {.kind = IPU_ALLOCATE, .work = {3, 8, 12}},
                {.kind = IPU_RELEASE, .work = {3, 8, 12}},
                {.kind = IPU_ALLOCATE, .work = {0, 6, 6}}));
    assert(tiles[3].peak == 8 && tiles[3].peak_at == 1 && tiles[3].reserved == 5);
    assert(tiles[0].peak == 6 && tiles[0].peak_at == 3 && tiles[1].peak_at == -1);
}

static void test_errors(void) {
    IpuMachine broken = machine;
    broken.link.latency = NAN;
    assert(ipu_simulate(&broken, NULL, 0, &result) == IPU_BAD_MACHINE);
    assert(ipu_simulate(NULL, NULL, 0, &result) == IPU_BAD_ARGUMENT);
    assert(ipu_simulate(&machine, NULL, 1, &result) == IPU_BAD_ARGUMENT);
    assert(ipu_simulate(&machine, NULL, 0, NULL) == IPU_BAD_ARGUMENT);
    assert(RUN(WORK(0, 1), WORK(2, 1)) == IPU_BAD_INSTRUCTION && result.fault_at == 1);
    assert(RUN({.kind = IPU_ALLOCATE, .work = {0, 1, 5}}) == IPU_BAD_INSTRUCTION);
    assert(RUN({.kind = IPU_RELEASE, .work = {0, 1, 1}}) == IPU_BAD_RELEASE);
    assert(RUN(BLOCK(IPU_REPEAT, 0, 1, 2), {.kind = IPU_ALLOCATE, .work = {0, 1, 1}}) ==
           IPU_BAD_RELEASE);
    assert(RUN(BLOCK(IPU_REPEAT, 0, 1, 2)) == IPU_BAD_BLOCK);
    assert(RUN(BLOCK(IPU_STAGE, 0, 0, 0)) == IPU_BAD_BLOCK);
    result.event_capacity = 0;
    assert(RUN(BLOCK(IPU_PIPELINE, -1, 1, 1), BLOCK(IPU_STAGE, 0, 0, 0)) == IPU_NO_ROOM);
    result.event_capacity = 16;
}

static int64_t any(int small) {
    static const int64_t extremes[] = {-1, INT64_MIN, INT64_MAX, INT64_C(1) << 60};
    return rand() % 60 ? rand() % small : extremes[rand() % 4];
}

static IpuSpread any_spread(void) { return (IpuSpread){any(4), any(3) | 2, any(8)}; }

static void test_random_programs(void) {
    int accepted = 0;
    for (int trial = 0; trial < 200000; trial++) {
        int length = 1 + rand() % 6;
        IpuInstruction *program = malloc(length * sizeof *program);
        for (int at = 0; at < length; at++)
            program[at] = (IpuInstruction){any(IPU_KINDS), any(2),       any(2),      any(5),
                                           any_spread(),   any_spread(), any_spread()};
        int status = ipu_simulate(&machine, program, length, &result);
        assert(strcmp(ipu_describe(status), ipu_describe(-1)) && result.fault_at < length);
        assert(isfinite(result.cycles) && result.cycles >= 0);
        accepted += !status;
        free(program);
    }
    assert(accepted > 10000);
}

int main(void) {
    test_time();
    test_memory();
    test_errors();
    test_random_programs();
    return 0;
}
