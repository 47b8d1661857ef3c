#include "check.h"

enum { ALL = WEFTLINE_READ | WEFTLINE_WRITE | WEFTLINE_ATOMIC };

static weftline_remote at(pair *p, weftline_region *region, uint64_t offset) {
    return (weftline_remote){p->to_b, weftline_region_key(region), offset};
}

static void puts_are_visible_and_gets_return_them(pair *p) {
    unsigned char *own = calloc(MIB + 8, 1), *sent = pattern(MIB, 1);
    weftline_region *regions[2];
    OK(weftline_register(p->b, own, MIB + 8, ALL, NULL, &regions[0]));
    OK(weftline_allocate(p->b, MIB + 8, ALL, &regions[1]));
    for (int i = 0; i < 2; i++) {
        unsigned char *back = pattern(MIB, 2);
        weftline_notification note;
        OK(weftline_put(p->a, at(p, regions[i], 8), sent, MIB, OPTIONS(.flags = WEFTLINE_WITH_DATA, .data = 42)));
        OK(weftline_wait_notification(p->b, PATIENCE_MS, &note));
        REQUIRE(note.data == 42 && note.offset == 8 && note.len == MIB && note.peer == p->to_a);
        REQUIRE(note.key == weftline_region_key(regions[i]));
        REQUIRE(!memcmp((char *)weftline_region_start(regions[i]) + 8, sent, MIB));
        OK(weftline_get(p->a, at(p, regions[i], 8), back, MIB, NULL));
        REQUIRE(!memcmp(back, sent, MIB));
        weftline_region_free(regions[i]);
        free(back);
    }
    free(own);
    free(sent);
}

static void lists_move_pieces(pair *p) {
    char memory[] = "........", back[] = "------";
    weftline_piece pieces[] = {{0, 5, 2}, {4, 0, 2}};
    weftline_region *region;
    OK(weftline_register(p->b, memory, 8, ALL, NULL, &region));
    OK(weftline_put_list(p->a, at(p, region, 1), "abcdef", 6, pieces, 2, OPTIONS(.flags = WEFTLINE_ASYNC)));
    REQUIRE(completed(p->a).status == WEFTLINE_OK);
    OK(weftline_flush(p->a, p->to_b, NULL));
    REQUIRE(!strcmp(memory, ".ef...ab"));
    OK(weftline_get_list(p->a, at(p, region, 1), back, 6, pieces, 2, NULL));
    REQUIRE(!strcmp(back, "ab--ef"));
    FAILS(weftline_get_list(p->a, at(p, region, 0), back, 5, pieces, 2, NULL), WEFTLINE_INVALID, "piece 1");
    weftline_region_free(region);
}

static void atomics_return_what_was_there(pair *p) {
    struct {
        uint64_t count;
        float sums[2];
    } memory = {10, {1, 2}};
    uint64_t old, five = 5, fifteen = 15;
    weftline_region *region;
    OK(weftline_register(p->b, &memory, sizeof memory, ALL, NULL, &region));
    weftline_remote count = at(p, region, 0);
    OK(weftline_atomic(p->a, count, WEFTLINE_ADD, WEFTLINE_U64, 1, &five, NULL, &old, NULL));
    REQUIRE(old == 10);
    OK(weftline_atomic(p->a, count, WEFTLINE_COMPARE_SWAP, WEFTLINE_U64, 1, &five, &five, &old, NULL));
    REQUIRE(old == 15 && memory.count == 15);
    OK(weftline_atomic(p->a, count, WEFTLINE_COMPARE_SWAP, WEFTLINE_U64, 1, &five, &fifteen, &old, NULL));
    REQUIRE(old == 15 && memory.count == 5);
    OK(weftline_atomic(p->a, at(p, region, 8), WEFTLINE_MAX, WEFTLINE_F32, 2, (float[]){7, 0}, NULL, NULL, NULL));
    REQUIRE(memory.sums[0] == 7 && memory.sums[1] == 2);
    FAILS(weftline_atomic(p->a, count, 99, WEFTLINE_U64, 1, &five, NULL, NULL, NULL), WEFTLINE_INVALID, "99");
    FAILS(weftline_atomic(p->a, count, WEFTLINE_ADD, WEFTLINE_U64, MIB, &five, NULL, NULL, NULL),
          WEFTLINE_INVALID, "limit");
    weftline_region_free(region);
}

static void refusals_have_codes_of_their_own(pair *p) {
    char memory[8] = "", byte;
    weftline_region *region;
    OK(weftline_register(p->b, memory, sizeof memory, WEFTLINE_READ, NULL, &region));
    weftline_remote start = at(p, region, 0);
    FAILS(weftline_put(p->a, start, "x", 1, NULL), WEFTLINE_FORBIDDEN, "rights");
    FAILS(weftline_get(p->a, at(p, region, 8), &byte, 1, NULL), WEFTLINE_OUT_OF_BOUNDS, "outside");
    weftline_region_free(region);
    OK(weftline_get(p->a, start, &byte, 1, OPTIONS(.flags = WEFTLINE_ASYNC)));
    REQUIRE(completed(p->a).status == WEFTLINE_BAD_KEY && strstr(weftline_last_error(), "revoked"));
}

static void region_may_outlive_its_endpoint(pair *p) {
    char memory[8];
    weftline_region *regions[2];
    OK(weftline_register(p->b, memory, sizeof memory, ALL, NULL, &regions[0]));
    OK(weftline_allocate(p->b, 8, ALL, &regions[1]));
    OK(weftline_put(p->a, at(p, regions[1], 0), "kept", 5, NULL));
    OK(weftline_close(p->b));
    p->b = NULL;
    REQUIRE(!strcmp(weftline_region_start(regions[1]), "kept"));
    weftline_region_free(regions[0]);
    weftline_region_free(regions[1]);
}

int main(void) {
    RUN(puts_are_visible_and_gets_return_them);
    RUN(lists_move_pieces);
    RUN(atomics_return_what_was_there);
    RUN(refusals_have_codes_of_their_own);
    RUN(region_may_outlive_its_endpoint);
}
