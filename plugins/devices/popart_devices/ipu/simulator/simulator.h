/* Steps a mapped program through every tile of one replica's IPUs.
 *
 * Each tile has a clock and a count of bytes in use. Times are in tile cycles.
 * `ipu_simulate` keeps no state between calls, and reports every fault by its result.
 */

/* How an amount is dealt out: `each` to tile `first`, to the next, and so on until `total` is
 * used up. It wraps from an IPU's last tile to its first, and may reach a tile only once. */
typedef struct {
    int64_t first, each, total;
} IpuSpread;

enum {
    IPU_RESERVE,    /* `work` bytes are in use for the whole program. */
    IPU_ALLOCATE,   /* `work` bytes come into use. */
    IPU_RELEASE,    /* `work` bytes go out of use. A block must release all that it allocates. */
    IPU_SUPERSTEP,  /* If anything is `sent` or `received`, the tiles sync and exchange those
                       bytes. Each then computes for its cycles of `work`. */
    IPU_LINK,       /* `count` bytes go to IPU `other`; in a pipeline, when the turn ends. */
    IPU_COLLECTIVE, /* `other` rounds of a ring of replicas, each of which moves `count` bytes. */
    IPU_HOST,       /* `count` bytes to or from the host. If `other` is 1, I/O tiles move them
                       while the rest compute, until the enclosing block ends. */
    IPU_REMOTE,     /* `count` bytes to or from streaming memory. */
    IPU_REPEAT,     /* A block: the next `other` instructions run `count` times, on IPU `ipu`, or
                       on all if that is -1. */
    IPU_PIPELINE,   /* A block of `other` instructions, made of stages. In turn t, stage s works
                       on micro-batch t - s, if that is one of the `count`. */
    IPU_STAGE,      /* A block of `other` instructions, directly inside a pipeline. */
    IPU_KINDS
};

typedef struct {
    int64_t kind, ipu, other, count;
    IpuSpread work, sent, received;
} IpuInstruction;

typedef struct {
    double bytes_per_cycle, latency;
} IpuChannel;

typedef struct {
    int64_t ipus, tiles;
    IpuChannel exchange; /* Of one tile. Its latency is that of a sync. */
    IpuChannel link, host, remote;
    double hop_latency; /* For each IPU that a link transfer passes on its way. */
} IpuMachine;

/* What one instruction did. The cycles are what it added to its IPU's slowest tile, summed over
 * all of its runs. `start` and `end` are of its first run, and the bytes are of the temporaries
 * after it: on the fullest tile and on the whole IPU. */
typedef struct {
    double sync, exchange, compute, start, end;
    int64_t fullest_bytes, total_bytes;
} IpuRecord;

/* A tile's reserved bytes, its most temporaries, and the instruction that reached them (or -1). */
typedef struct {
    int64_t reserved, peak, peak_at;
} IpuTile;

/* A stage at work. Turns in which the pipeline is full are alike: one stands for `repeats`. */
typedef struct {
    int64_t stage, ipu, turn, repeats;
    double start, end;
} IpuEvent;

typedef struct {
    IpuRecord *records; /* One for each instruction. */
    IpuTile *tiles;     /* One for each tile of each IPU. */
    IpuEvent *events;   /* Room for `event_capacity`. A pipeline of S stages makes at most S * S. */
    int64_t event_capacity;
    /* The rest are results. */
    int64_t event_count;
    int64_t fault_at; /* The instruction to blame for an error, or -1. */
    double cycles;
} IpuResult;

enum {
    IPU_OK,
    IPU_BAD_ARGUMENT,
    IPU_BAD_MACHINE,
    IPU_BAD_INSTRUCTION,
    IPU_BAD_BLOCK,
    IPU_BAD_RELEASE,
    IPU_NO_ROOM
};

/* Returns IPU_OK or an error. A program that overfills a tile is no error: see `tiles`. */
int ipu_simulate(const IpuMachine *machine, const IpuInstruction *program, int64_t length,
                 IpuResult *result);

/* Words for a result of `ipu_simulate`. Never NULL. */
const char *ipu_describe(int status);
