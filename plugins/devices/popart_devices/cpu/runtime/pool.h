/* Runs a table of compiled kernels on a persistent pool of threads.
 *
 * A table is an array of 64-bit words. An address in it is a slot and a byte offset, and means
 * slots[slot] + offset. The instructions are:
 *
 *   STAGE  count task...        Run that many tasks side by side, and wait for all of them.
 *   POINT  slot address         Set a slot.
 *   AGAIN  slot target          Count a slot down, and jump to the target unless it reached zero.
 *   UNLESS address target       Jump to the target unless the byte there is set.
 *   CHECK  address              Return to the caller if the byte there is set.
 *   RETURN                      Return to the caller.
 *
 * A task is given by its position in the table, where it is a list of calls that ends with 0.
 * A call is a function, a count, and that many addresses, which the function gets as an array.
 */

enum { POPART_STAGE, POPART_POINT, POPART_AGAIN, POPART_UNLESS, POPART_CHECK, POPART_RETURN };
enum { POPART_MOST_THREADS = 256, POPART_MOST_ARGUMENTS = 192 };

/* Starts at `position`, and returns the position of the instruction that ended the run.
 * The results do not depend on how many threads are free to help.
 * `timings` is NULL, or as long as the table: each call then adds its nanoseconds at its own
 * position, and 1 at the next. */
int64_t popart_run(const int64_t *table, int64_t position, char **slots, int64_t *timings);
