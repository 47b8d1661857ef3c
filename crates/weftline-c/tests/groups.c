/* Groups and collectives. Each rank is a thread with an endpoint of its own. */
#include <pthread.h>
#include <unistd.h>

#include "check.h"

#define COLLECTIVE(...) (&(weftline_collective){.size = sizeof(weftline_collective), __VA_ARGS__})
enum { RANKS = 3, COUNT = 50001 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char stored[WEFTLINE_STORE_VALUE_BYTES];
static size_t stored_len;

static int set(void *context, const char *key, const void *value, size_t len) {
    REQUIRE(context == stored && strstr(key, "weftline") && len <= sizeof stored);
    pthread_mutex_lock(&lock);
    memcpy(stored, value, stored_len = len);
    return pthread_mutex_unlock(&lock);
}

static int get(void *context, const char *key, void *value, size_t *len) {
    REQUIRE(context == stored && strstr(key, "weftline"));
    pthread_mutex_lock(&lock);
    memcpy(value, stored, *len = stored_len);
    return pthread_mutex_unlock(&lock);
}

static void collectives_give_their_results(weftline_group *group, size_t rank) {
    double *values = malloc(COUNT * sizeof *values), *means = malloc(COUNT * sizeof *means);
    for (size_t at = 0; at < COUNT; at++) values[at] = (double)(at + rank);
    OK(weftline_all_reduce(group, values, means, COUNT, WEFTLINE_FLOAT64, WEFTLINE_AVERAGE));
    OK(weftline_all_reduce(group, values, values, COUNT, WEFTLINE_FLOAT64, WEFTLINE_MAX));
    for (size_t at = 0; at < COUNT; at++) REQUIRE(means[at] == at + 1 && values[at] == at + 2);
    free(values);
    free(means);

    char word[3] = {(char)('a' + rank)};
    OK(weftline_broadcast(group, word, sizeof word, 2));
    REQUIRE(!strcmp(word, "c"));

    size_t counts[RANKS] = {2, 0, 1};
    int16_t own[2] = {(int16_t)rank, -1}, all[3] = {9, 9, 9};
    weftline_handle *handle;
    OK(weftline_group_start(group,
                            COLLECTIVE(.kind = WEFTLINE_ALL_GATHER, .datatype = WEFTLINE_INT16, .input = own,
                                       .input_count = counts[rank], .output = all, .output_count = 3,
                                       .output_counts = counts),
                            NULL, &handle));
    weftline_status status;
    while ((status = weftline_handle_wait(handle, 0)) == WEFTLINE_IN_PROGRESS) usleep(100);
    REQUIRE(status == WEFTLINE_OK && all[0] == 0 && all[1] == -1 && all[2] == 2);
}

static void wrong_calls_are_refused(weftline_group *group, size_t rank) {
    float value = 0;
    FAILS(weftline_group_run(group, COLLECTIVE(.kind = 99), NULL), WEFTLINE_INVALID, "no collective");
    FAILS(weftline_group_run(group, &(weftline_collective){0}, NULL), WEFTLINE_INVALID, "size");
    FAILS(weftline_all_reduce(group, NULL, NULL, 1, WEFTLINE_INT8, WEFTLINE_SUM), WEFTLINE_INVALID, "null");
    FAILS(weftline_broadcast(group, &value, SIZE_MAX, 0), WEFTLINE_INVALID, "length");
    weftline_group *part;
    OK(weftline_group_split(group, rank == 1 ? WEFTLINE_NO_COLOUR : 4, 0, &part));
    REQUIRE(weftline_group_size(part) == (rank == 1 ? 0 : 2));
    if (part)
        FAILS(weftline_all_reduce(part, &value, &value, 1, rank ? WEFTLINE_INT32 : WEFTLINE_FLOAT32, WEFTLINE_SUM),
              WEFTLINE_MISMATCH, "the job's rank 2");
    OK(weftline_barrier(group));
    weftline_group_free(part);
}

static void *one_rank(void *argument) {
    size_t rank = (size_t)argument;
    weftline_endpoint *endpoint = open_endpoint();
    weftline_store store = {stored, set, get};
    weftline_meeting_options options = {.size = sizeof options, .rank = rank, .ranks = RANKS, .store = &store};
    weftline_meeting *meeting;
    weftline_group *group, *smaller, *larger = NULL;
    OK(weftline_meeting_new(&options, &meeting));
    OK(weftline_meeting_join(meeting, endpoint, &group));
    OK(weftline_group_set_timeout(group, PATIENCE_MS));
    REQUIRE(weftline_group_rank(group) == rank);
    collectives_give_their_results(group, rank);
    wrong_calls_are_refused(group, rank);

    /* The last rank starts again. */
    if (rank == RANKS - 1) {
        OK(weftline_close(endpoint));
        OK(weftline_meeting_rejoin(meeting, endpoint = open_endpoint(), &larger));
    } else {
        FAILS(weftline_barrier(group), WEFTLINE_PEER_FAILED, "rank 2");
        OK(weftline_group_shrink(group, &smaller));
        while (!larger) OK(weftline_group_admit(smaller, meeting, &larger));
        weftline_group_free(smaller);
    }
    collectives_give_their_results(larger, rank);
    weftline_group_free(group);
    weftline_group_free(larger);
    weftline_meeting_free(meeting);
    OK(weftline_close(endpoint));
    return NULL;
}

int main(void) {
    pthread_t threads[RANKS];
    for (size_t rank = 0; rank < RANKS; rank++) REQUIRE(!pthread_create(&threads[rank], NULL, one_rank, (void *)rank));
    for (size_t rank = 0; rank < RANKS; rank++) pthread_join(threads[rank], NULL);
    puts("ok groups");
}
