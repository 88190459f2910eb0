#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#include "simulator.h"

enum { MOST_IPUS = 1024, MOST_TILES = 4096, MOST_DEPTH = 64 };
/* Sums of amounts up to this cannot overflow before they are checked against it. */
static const int64_t MOST_AMOUNT = INT64_C(1) << 60;

typedef struct {
    double front;     /* The clock of its slowest tile. */
    double host_free; /* When its I/O tiles will have finished. */
    double link_end;  /* In a pipeline, how long this turn's copies keep its links busy. */
    int64_t bytes;    /* Temporaries, over all tiles. */
    int64_t reserved;
} Ipu;

typedef struct {
    const IpuMachine *machine;
    const IpuInstruction *program;
    IpuResult *result;
    Ipu *ipus;
    double *clocks;
    int64_t *live;
} Simulation;

/* Which instructions to run, how many runs this one stands for, and whether links wait. */
typedef struct {
    int64_t begin, end;
    double weight;
    bool pipelined;
} Block;

static double later(double a, double b) { return a > b ? a : b; }

static bool within(int64_t value, int64_t least, int64_t most) {
    return least <= value && value <= most;
}

static bool is_block(const IpuInstruction *each) { return each->kind >= IPU_REPEAT; }

static int blame(IpuResult *result, int64_t at, int status) {
    result->fault_at = at;
    return status;
}

/* Checking */

static int64_t reach(IpuSpread spread) {
    return spread.total ? (spread.total + spread.each - 1) / spread.each : 0;
}

static bool valid_channel(IpuChannel channel) {
    return isfinite(channel.bytes_per_cycle) && channel.bytes_per_cycle > 0 &&
           isfinite(channel.latency) && channel.latency >= 0;
}

static bool valid_machine(const IpuMachine *machine) {
    return within(machine->ipus, 1, MOST_IPUS) && within(machine->tiles, 1, MOST_TILES) &&
           valid_channel(machine->exchange) && valid_channel(machine->link) &&
           valid_channel(machine->host) && valid_channel(machine->remote) &&
           isfinite(machine->hop_latency) && machine->hop_latency >= 0;
}

static bool valid_spread(IpuSpread spread, int64_t tiles) {
    return within(spread.first, 0, tiles - 1) && within(spread.total, 0, MOST_AMOUNT) &&
           within(spread.each, spread.total > 0, MOST_AMOUNT) && reach(spread) <= tiles;
}

static bool valid_instruction(const IpuMachine *machine, const IpuInstruction *each) {
    int64_t most_other = each->kind == IPU_LINK   ? machine->ipus - 1
                         : each->kind == IPU_HOST ? 1
                                                  : MOST_AMOUNT;
    bool may_span = each->kind == IPU_REPEAT || each->kind == IPU_PIPELINE;
    return within(each->kind, 0, IPU_KINDS - 1) &&
           within(each->ipu, may_span ? -1 : 0, machine->ipus - 1) &&
           within(each->count, may_span, MOST_AMOUNT) && within(each->other, 0, most_other) &&
           valid_spread(each->work, machine->tiles) && valid_spread(each->sent, machine->tiles) &&
           valid_spread(each->received, machine->tiles);
}

static int check(const Simulation *s, Block block, int64_t parent, int depth) {
    for (int64_t at = block.begin; at < block.end; at++) {
        const IpuInstruction *each = &s->program[at];
        if (!valid_instruction(s->machine, each)) return blame(s->result, at, IPU_BAD_INSTRUCTION);
        if ((each->kind == IPU_STAGE) != (parent == IPU_PIPELINE))
            return blame(s->result, at, IPU_BAD_BLOCK);
        if (!is_block(each)) continue;
        bool pipelines = each->kind == IPU_PIPELINE;
        if (each->other >= block.end - at || depth == MOST_DEPTH || (pipelines && block.pipelined))
            return blame(s->result, at, IPU_BAD_BLOCK);
        Block body = {at + 1, at + 1 + each->other, 0, block.pipelined || pipelines};
        int status = check(s, body, each->kind, depth + 1);
        if (status) return status;
        at += each->other;
    }
    return IPU_OK;
}

/* Tiles */

static int64_t share(IpuSpread spread, int64_t tile, int64_t tiles, int64_t reached) {
    int64_t place = tile - spread.first + (tile < spread.first ? tiles : 0);
    if (place >= reached) return 0;
    return place == reached - 1 ? spread.total - place * spread.each : spread.each;
}

/* Every tile of the IPU waits until `time`. */
static void hold(Simulation *s, int64_t ipu, double time) {
    double *clocks = s->clocks + ipu * s->machine->tiles;
    for (int64_t tile = 0; tile < s->machine->tiles; tile++) clocks[tile] = time;
    s->ipus[ipu].front = time;
}

static int change_memory(Simulation *s, int64_t at) {
    const IpuInstruction *each = &s->program[at];
    int64_t tiles = s->machine->tiles, reached = reach(each->work), fullest = 0;
    int64_t *live = s->live + each->ipu * tiles, sign = each->kind == IPU_RELEASE ? -1 : 1;
    IpuTile *results = s->result->tiles + each->ipu * tiles;
    Ipu *ipu = &s->ipus[each->ipu];
    int64_t *sum = each->kind == IPU_RESERVE ? &ipu->reserved : &ipu->bytes;
    if ((*sum += sign * each->work.total) > MOST_AMOUNT) return IPU_BAD_INSTRUCTION;
    for (int64_t tile = 0; tile < tiles; tile++) {
        int64_t bytes = share(each->work, tile, tiles, reached);
        if (each->kind == IPU_RESERVE) results[tile].reserved += bytes;
        else if ((live[tile] += sign * bytes) < 0) return IPU_BAD_RELEASE;
        if (live[tile] > results[tile].peak) {
            results[tile].peak = live[tile];
            results[tile].peak_at = at;
        }
        if (live[tile] > fullest) fullest = live[tile];
    }
    s->result->records[at].fullest_bytes = fullest;
    s->result->records[at].total_bytes = ipu->bytes;
    return IPU_OK;
}

static void superstep(Simulation *s, const IpuInstruction *each, IpuRecord *record, double weight) {
    int64_t tiles = s->machine->tiles, working = reach(each->work);
    int64_t sending = reach(each->sent), receiving = reach(each->received);
    double *clocks = s->clocks + each->ipu * tiles, front = s->ipus[each->ipu].front;
    if (sending || receiving) {
        double synced = front + s->machine->exchange.latency;
        double pace = 1 / s->machine->exchange.bytes_per_cycle;
        for (int64_t tile = 0; tile < tiles; tile++) {
            int64_t out = share(each->sent, tile, tiles, sending);
            int64_t in = share(each->received, tile, tiles, receiving);
            clocks[tile] = synced + (double)(out > in ? out : in) * pace;
            front = later(front, clocks[tile]);
        }
        record->sync += weight * s->machine->exchange.latency;
        record->exchange += weight * (front - synced);
    }
    double exchanged = front;
    for (int64_t tile = 0; tile < tiles; tile++) {
        clocks[tile] += (double)share(each->work, tile, tiles, working);
        front = later(front, clocks[tile]);
    }
    record->compute += weight * (front - exchanged);
    s->ipus[each->ipu].front = front;
}

/* Off the chip */

static double duration(IpuChannel channel, int64_t bytes) {
    return channel.latency + (double)bytes / channel.bytes_per_cycle;
}

static void stall(Simulation *s, int64_t ipu, double cycles, IpuRecord *record, double weight) {
    record->sync += weight * s->machine->exchange.latency;
    record->exchange += weight * cycles;
    hold(s, ipu, s->ipus[ipu].front + s->machine->exchange.latency + cycles);
}

static void copy_over_link(Simulation *s, const IpuInstruction *each, IpuRecord *record, Block block) {
    Ipu *source = &s->ipus[each->ipu], *target = &s->ipus[each->other];
    double passed = later((double)llabs(each->other - each->ipu) - 1, 0);
    double cycles = duration(s->machine->link, each->count) + passed * s->machine->hop_latency;
    if (block.pipelined) {
        source->link_end += cycles;
        record->exchange += block.weight * cycles;
        return;
    }
    source->front = later(source->front, target->front);
    stall(s, each->ipu, cycles, record, block.weight);
    hold(s, each->other, source->front);
}

/* Blocks */

/* The IPU, or all of them for -1, waits for its slowest tile and for its I/O tiles. */
static double barrier(Simulation *s, int64_t which, double earliest) {
    int64_t first = which < 0 ? 0 : which, last = which < 0 ? s->machine->ipus - 1 : which;
    for (int64_t ipu = first; ipu <= last; ipu++)
        earliest = later(earliest, later(s->ipus[ipu].front, s->ipus[ipu].host_free));
    for (int64_t ipu = first; ipu <= last; ipu++) hold(s, ipu, earliest);
    return earliest;
}

static uint64_t bytes_in_use(const Simulation *s) {
    uint64_t total = 0; /* Only compared, so it may wrap. */
    for (int64_t ipu = 0; ipu < s->machine->ipus; ipu++) total += (uint64_t)s->ipus[ipu].bytes;
    return total;
}

static int run(Simulation *s, Block block);

static int run_body(Simulation *s, int64_t at, double weight, bool pipelined) {
    uint64_t before = bytes_in_use(s);
    int status = run(s, (Block){at + 1, at + 1 + s->program[at].other, weight, pipelined});
    return status || bytes_in_use(s) == before ? status : blame(s->result, at, IPU_BAD_RELEASE);
}

/* A pass starts and ends with all tiles in step, so one pass gives the time of each. */
static int repeat(Simulation *s, int64_t at, Block block) {
    const IpuInstruction *each = &s->program[at];
    double start = barrier(s, each->ipu, 0), count = (double)each->count;
    int status = run_body(s, at, block.weight * count, block.pipelined);
    barrier(s, each->ipu, start + count * (barrier(s, each->ipu, 0) - start));
    return status;
}

static int take_turn(Simulation *s, int64_t at, int64_t turn, int64_t repeats, double weight) {
    const IpuInstruction *pipe = &s->program[at];
    IpuResult *result = s->result;
    double start = barrier(s, -1, 0), copies = 0;
    int64_t stage = 0;
    for (int64_t head = at + 1; head <= at + pipe->other; head += 1 + s->program[head].other) {
        if (within(turn - stage, 0, pipe->count - 1)) {
            int64_t ipu = s->program[head].ipu;
            double begun = s->ipus[ipu].front;
            int status = run_body(s, head, weight * (double)repeats, true);
            if (status) return status;
            if (result->event_count == result->event_capacity) return blame(result, at, IPU_NO_ROOM);
            result->events[result->event_count++] =
                (IpuEvent){stage, ipu, turn, repeats, begun, s->ipus[ipu].front};
        }
        stage++;
    }
    for (int64_t ipu = 0; ipu < s->machine->ipus; ipu++) {
        copies = later(copies, s->ipus[ipu].link_end);
        s->ipus[ipu].link_end = 0;
    }
    double end = barrier(s, -1, 0) + s->machine->exchange.latency + copies;
    barrier(s, -1, start + (double)repeats * (end - start));
    return IPU_OK;
}

static int pipeline(Simulation *s, int64_t at, Block block) {
    const IpuInstruction *pipe = &s->program[at];
    int64_t stages = 0, repeats;
    for (int64_t head = at + 1; head <= at + pipe->other; head += 1 + s->program[head].other)
        stages++;
    for (int64_t turn = 0; stages && turn < pipe->count + stages - 1; turn += repeats) {
        repeats = turn == stages - 1 && pipe->count > turn ? pipe->count - turn : 1;
        int status = take_turn(s, at, turn, repeats, block.weight);
        if (status) return status;
    }
    return IPU_OK;
}

static int execute(Simulation *s, int64_t at, Block block, bool is_first_run) {
    const IpuInstruction *each = &s->program[at];
    const IpuMachine *machine = s->machine;
    IpuRecord *record = &s->result->records[at];
    int status = IPU_OK;
    switch (each->kind) {
    case IPU_REPEAT: return repeat(s, at, block);
    case IPU_PIPELINE: return pipeline(s, at, block);
    case IPU_SUPERSTEP: superstep(s, each, record, block.weight); break;
    case IPU_LINK: copy_over_link(s, each, record, block); break;
    case IPU_COLLECTIVE:
        stall(s, each->ipu, (double)each->other * duration(machine->link, each->count), record,
              block.weight);
        break;
    case IPU_REMOTE:
        stall(s, each->ipu, duration(machine->remote, each->count), record, block.weight);
        break;
    case IPU_HOST: {
        Ipu *ipu = &s->ipus[each->ipu];
        double cycles = duration(machine->host, each->count);
        if (each->other) ipu->host_free = later(ipu->host_free, ipu->front) + cycles;
        else stall(s, each->ipu, cycles, record, block.weight);
        break;
    }
    default:
        if (each->kind != IPU_RESERVE || is_first_run) status = change_memory(s, at);
    }
    return status ? blame(s->result, at, status) : IPU_OK;
}

static int run(Simulation *s, Block block) {
    for (int64_t at = block.begin; at < block.end; at++) {
        const IpuInstruction *each = &s->program[at];
        IpuRecord *record = &s->result->records[at];
        const Ipu *ipu = &s->ipus[each->ipu < 0 ? 0 : each->ipu];
        bool is_first_run = record->start < 0;
        if (is_first_run) record->start = ipu->front;
        int status = execute(s, at, block, is_first_run);
        if (status) return status;
        if (is_first_run) record->end = ipu->front;
        if (is_block(each)) at += each->other;
    }
    return IPU_OK;
}

int ipu_simulate(const IpuMachine *machine, const IpuInstruction *program, int64_t length,
                 IpuResult *result) {
    if (!result) return IPU_BAD_ARGUMENT;
    result->event_count = 0;
    result->fault_at = -1;
    result->cycles = 0;
    if (!machine || !result->tiles || !within(length, 0, MOST_AMOUNT) ||
        (length && (!program || !result->records)) || result->event_capacity < 0 ||
        (result->event_capacity && !result->events))
        return IPU_BAD_ARGUMENT;
    if (!valid_machine(machine)) return IPU_BAD_MACHINE;

    Simulation s = {machine, program, result, NULL, NULL, NULL};
    Block whole = {0, length, 1, false};
    int status = check(&s, whole, IPU_REPEAT, 0);
    if (status) return status;

    size_t tiles = (size_t)(machine->ipus * machine->tiles);
    for (size_t tile = 0; tile < tiles; tile++) result->tiles[tile] = (IpuTile){0, 0, -1};
    for (int64_t at = 0; at < length; at++) result->records[at] = (IpuRecord){.start = -1};
    s.ipus = calloc((size_t)machine->ipus, sizeof *s.ipus);
    s.clocks = calloc(tiles, sizeof *s.clocks);
    s.live = calloc(tiles, sizeof *s.live);
    status = s.ipus && s.clocks && s.live ? run(&s, whole) : IPU_NO_ROOM;
    if (!status) result->cycles = barrier(&s, -1, 0);
    free(s.ipus);
    free(s.clocks);
    free(s.live);
    return status;
}

const char *ipu_describe(int status) {
    switch (status) {
    case IPU_OK: return "no error";
    case IPU_BAD_ARGUMENT: return "a pointer is null or a length is negative";
    case IPU_BAD_MACHINE: return "the machine's sizes, rates or latencies are out of range";
    case IPU_BAD_INSTRUCTION: return "an instruction's kind, IPU or amounts are out of range";
    case IPU_BAD_BLOCK: return "a block overruns, is nested too deeply, or is in the wrong place";
    case IPU_BAD_RELEASE: return "releases do not match allocations";
    case IPU_NO_ROOM: return "there is no room for the results";
    default: return "unknown status";
    }
}
