#include "check.h"

enum { LAYERS = 3, PAGES = 8, PAGE = 5000, POOL = PAGES * PAGE };

typedef struct {
    unsigned char *bytes[LAYERS];
    weftline_region *regions[LAYERS];
} pool;

static pool open_pool(weftline_endpoint *endpoint, unsigned seed, uint32_t rights) {
    pool made;
    for (unsigned i = 0; i < LAYERS; i++) {
        made.bytes[i] = pattern(POOL, seed + i);
        OK(weftline_register(endpoint, made.bytes[i], POOL, rights, NULL, &made.regions[i]));
    }
    return made;
}

static void close_pool(pool *open) {
    for (int i = 0; i < LAYERS; i++) {
        weftline_region_free(open->regions[i]);
        free(open->bytes[i]);
    }
}

static int same_page(pool *left, int left_page, pool *right, int right_page) {
    int same = 0;
    for (int i = 0; i < LAYERS; i++)
        same += !memcmp(left->bytes[i] + left_page * PAGE, right->bytes[i] + right_page * PAGE, PAGE);
    return same;
}

static void pages_move_until_their_grant_is_freed(pair *p) {
    pool ours = open_pool(p->a, 0, 0), theirs = open_pool(p->b, 9, WEFTLINE_READ | WEFTLINE_WRITE);
    uint64_t keys[LAYERS], second = 2;
    weftline_grant *grant;
    weftline_plan *plan;
    weftline_notification note;
    OK(weftline_plan_new(p->a, ours.regions, LAYERS, NULL, 0, PAGE, &plan));
    OK(weftline_grant_new(p->b, theirs.regions, LAYERS, WEFTLINE_READ | WEFTLINE_WRITE, keys, &grant));

    weftline_pages pages = {(uint32_t[]){0, 7}, (uint32_t[]){5, 2}, 2};
    OK(weftline_plan_put(p->a, plan, p->to_b, keys, LAYERS, &pages, OPTIONS(.flags = WEFTLINE_WITH_DATA, .data = 1)));
    REQUIRE(same_page(&ours, 0, &theirs, 5) == LAYERS && same_page(&ours, 7, &theirs, 2) == LAYERS);
    OK(weftline_plan_put(p->a, plan, p->to_b, keys, LAYERS, NULL,
                         OPTIONS(.flags = WEFTLINE_WITH_DATA | WEFTLINE_ASYNC, .data = 2, .context = 6)));
    weftline_completion done = completed(p->a);
    REQUIRE(done.status == WEFTLINE_OK && done.context == 6 && same_page(&ours, 0, &theirs, 0) == LAYERS);
    OK(weftline_wait_notification_from(p->b, p->to_a, &second, PATIENCE_MS, &note));
    REQUIRE(note.data == 2 && note.len == LAYERS * PAGE && note.key == keys[0]);
    OK(weftline_wait_notification(p->b, 0, &note));
    REQUIRE(note.data == 1);

    weftline_pages third = {(uint32_t[]){3}, (uint32_t[]){4}, 1}, past = {(uint32_t[]){PAGES}, (uint32_t[]){0}, 1};
    OK(weftline_plan_get(p->a, plan, p->to_b, keys, LAYERS, &third, NULL));
    REQUIRE(same_page(&ours, 3, &theirs, 4) == LAYERS);
    FAILS(weftline_plan_put(p->a, plan, p->to_b, keys, LAYERS, &past, NULL), WEFTLINE_INVALID, "past the last");
    FAILS(weftline_plan_put(p->a, plan, p->to_b, keys, 1, NULL, NULL), WEFTLINE_INVALID, "3 keys");

    weftline_grant_free(grant);
    third.remote = (uint32_t[]){6};
    REQUIRE(weftline_plan_put(p->a, plan, p->to_b, keys, LAYERS, &third, NULL) == WEFTLINE_BAD_KEY);
    REQUIRE(same_page(&ours, 3, &theirs, 6) == 0);
    weftline_plan_free(plan);
    close_pool(&ours);
    close_pool(&theirs);
}

static void rows_span_regions_and_keys(pair *p) {
    pool ours = open_pool(p->a, 0, 0), theirs = open_pool(p->b, 9, WEFTLINE_WRITE);
    weftline_row rows[] = {{2, 0, 10, 20, 30}, {0, 1, 40, 0, 7}};
    uint64_t keys[] = {weftline_region_key(theirs.regions[1]), weftline_region_key(theirs.regions[2])};
    weftline_plan *plan;
    OK(weftline_plan_new(p->a, ours.regions, LAYERS, rows, 2, 0, &plan));
    OK(weftline_plan_put(p->a, plan, p->to_b, keys, 2, NULL, NULL));
    REQUIRE(!memcmp(theirs.bytes[1] + 20, ours.bytes[2] + 10, 30) && !memcmp(theirs.bytes[2], ours.bytes[0] + 40, 7));
    weftline_plan_free(plan);
    FAILS(weftline_plan_new(p->a, ours.regions, 2, rows, 2, 0, &plan), WEFTLINE_INVALID, "piece 0");
    FAILS(weftline_plan_new(p->a, ours.regions, 2, rows, 5 * MIB, 0, &plan), WEFTLINE_INVALID, "limit is 4194304");
    close_pool(&ours);
    close_pool(&theirs);
}

static void tensors_keep_their_shapes(pair *p) {
    float weight[] = {1, 2, 3, 4, 5, 6}, weight_back[6] = {0};
    int64_t step = 77, step_back = 0;
    weftline_tensor sent[] = {{"weight", "float32", 2, (uint64_t[]){2, 3}, (uint8_t[]){1, 0}, weight},
                              {"step", "int64", 0, NULL, NULL, &step}};
    weftline_tensor room[] = {sent[0], sent[1]};
    weftline_envelope envelope;
    weftline_tensors *made;
    size_t count;
    for (int i = 0; i < 2; i++) OK(weftline_send_tensors(p->a, p->to_b, 4, sent, 2, NULL));

    FAILS(weftline_recv_tensors(p->b, WEFTLINE_ANY_PEER, 4, 31, NULL, &envelope, &made), WEFTLINE_INVALID, "32");
    OK(weftline_recv_tensors(p->b, WEFTLINE_ANY_PEER, 4, envelope.len, NULL, NULL, &made));
    const weftline_tensor *list = weftline_tensors_list(made, &count);
    REQUIRE(count == 2 && !strcmp(list[0].name, "weight") && !strcmp(list[1].dtype, "int64"));
    REQUIRE(list[0].axes == 2 && list[0].shape[1] == 3 && list[0].order[0] == 1);
    REQUIRE(!memcmp(list[0].start, weight, sizeof weight) && *(int64_t *)list[1].start == 77);
    weftline_tensors_free(made);

    room[0].start = weight_back, room[1].start = &step_back, room[1].dtype = "float64";
    FAILS(weftline_recv_tensors_into(p->b, p->to_a, 4, room, 2, NULL, NULL), WEFTLINE_INVALID, "float64");
    room[1].dtype = "int64";
    OK(weftline_recv_tensors_into(p->b, p->to_a, 0, room, 2, OPTIONS(.ignore = UINT64_MAX), &envelope));
    REQUIRE(envelope.tag == 4 && step_back == 77 && !memcmp(weight_back, weight, sizeof weight));
}

int main(void) {
    RUN(pages_move_until_their_grant_is_freed);
    RUN(rows_span_regions_and_keys);
    RUN(tensors_keep_their_shapes);
}
