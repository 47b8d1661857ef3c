/* The provider, its adapters and their memory regions, and what tests call. */
#include "double.h"

#define CARDS 2
#define REGIONS 4096

static Card cards[CARDS] = {
    {.limits = {1, 0, 1, 1, 1 << 30, 0, 4, 4, 4, 1 << 30, 256, 16, 16, 4096, 4096, 8192, 65536, 256, 65536, 56, 148, 0x10000}},
    /* A modest one, with no shared receive queue. */
    {.limits = {1, 0, 2, 2, 1 << 26, 0, 1, 1, 1, 1 << 16, 64, 2, 4, 48, 32, 0, 1024, 64, 4096, 8, 0, 0x10000}},
};

typedef struct {
    Object object;
    char *start;
    SIZE_T len;
    ULONG rights;
    UINT32 token;
    bool is_registered;
} Region;

/* A token's low bits are its place here. The remote one is its complement. */
static Region *regions[REGIONS];

char *reach(Object *adapter, UINT32 token, bool is_remote, UINT64 address, ULONG len, ULONG rights) {
    if (is_remote) token = ~token;
    Region *region = regions[token % REGIONS];
    if (!region || region->token != token || region->object.adapter != adapter) return NULL;
    UINT64 offset = address - (UINT64)region->start;
    bool fits = offset <= region->len && len <= region->len - offset;
    return fits && (region->rights & rights) == rights ? region->start + offset : NULL;
}

static void open_region(void *pointer) {
    static UINT32 tokens;
    Region *region = pointer;
    for (int tries = 0; regions[++tokens % REGIONS]; tries++) REQUIRE(tries < REGIONS, "regions do not pile up");
    regions[(region->token = tokens) % REGIONS] = region;
    region->is_registered = true;
}

static void shut_region(void *pointer) {
    Region *region = pointer;
    regions[region->token % REGIONS] = NULL;
    region->is_registered = false;
}

static HRESULT register_region(Region *region, char *start, SIZE_T len, ULONG flags, OVERLAPPED *overlapped) {
    ENTER_PRESENT(region, REGION);
    REQUIRE(!region->is_registered, "a region holds one buffer");
    REQUIRE(!(flags & ~(REMOTE_WRITE | REMOTE_READ | READ_SINK | DO_NOT_SECURE)), "a region's flags are known ones");
    REQUIRE((flags & REMOTE_WRITE) != (REMOTE_WRITE & ~LOCAL_WRITE), "the flag for remote writes is whole");
    REQUIRE(flags & DO_NOT_SECURE, "the double cannot secure memory, which keeps it from being freed");
    if (len > region->object.card->limits.registration_bytes) return ND_INVALID_PARAMETER;
    MEMORY_BASIC_INFORMATION page;
    for (char *at = start; at < start + len; at = (char *)page.BaseAddress + page.RegionSize) {
        DWORD writable = PAGE_READWRITE | PAGE_WRITECOPY | PAGE_EXECUTE_READWRITE;
        if (!VirtualQuery(at, &page, sizeof page) || page.State != MEM_COMMIT || page.Protect == PAGE_NOACCESS ||
            ((flags & LOCAL_WRITE) && !(page.Protect & writable)))
            return ND_ACCESS_VIOLATION;
    }
    region->start = start, region->len = len, region->rights = flags;
    return succeed(region, overlapped, open_region);
}

static HRESULT deregister_region(Region *region, OVERLAPPED *overlapped) {
    ENTER(region, REGION);
    REQUIRE(region->is_registered, "only what is registered is deregistered");
    return succeed(region, overlapped, shut_region);
}

static UINT32 local_token(Region *region) {
    ENTER(region, REGION);
    REQUIRE(region->is_registered, "a token is asked for once the registration has ended");
    return region->token;
}

static UINT32 remote_token(Region *region) { return ~local_token(region); }

static void destroy_region(void *region) {
    REQUIRE(!((Region *)region)->is_registered, "Deregister comes before the release");
}

static HRESULT create_region(Object *adapter, const GUID *id, HANDLE file, void **made) {
    static void *const table[] = {OVERLAPPED_METHODS, register_region, deregister_region, local_token, remote_token};
    ENTER_PRESENT(adapter, ADAPTER);
    check_creation(adapter, id, 0x55dfea2f, &file);
    *made = create(sizeof(Region), REGION, table, adapter, destroy_region);
    return ND_SUCCESS;
}

static ULONG address_of(Card *card) { return htonl(INADDR_LOOPBACK + (ULONG)(card - cards)); }

Card *card_at(const struct sockaddr *address, ULONG len) {
    const struct sockaddr_in *ip = (const void *)address;
    for (Card *card = cards; card < cards + CARDS && len >= sizeof *ip && ip->sin_family == AF_INET; card++)
        if (!card->is_removed && ip->sin_addr.s_addr == address_of(card)) return card;
    return NULL;
}

/* For a provider or an adapter. It asks for far more room than it needs. */
static HRESULT list_addresses(Object *object, SOCKET_ADDRESS_LIST *list, ULONG *len) {
    ENTER(object, ANY);
    if (object->kind == ADAPTER && is_removed(object)) return ND_DEVICE_REMOVED;
    ULONG room = *len;
    if (room < (*len = 2048)) return ND_BUFFER_OVERFLOW;
    struct sockaddr_in *address = (void *)((char *)list + 1024);
    SOCKET_ADDRESS *entries = list->Address;
    list->iAddressCount = 0;
    for (Card *card = cards; card < cards + CARDS; card++) {
        if (card->is_removed || (object->card && object->card != card)) continue;
        *address = (struct sockaddr_in){AF_INET, .sin_addr.s_addr = address_of(card)};
        entries[list->iAddressCount++] = (SOCKET_ADDRESS){(void *)address, sizeof *address};
        address++;
    }
    return ND_SUCCESS;
}

static HRESULT create_file(Object *adapter, HANDLE *file) {
    ENTER_PRESENT(adapter, ADAPTER);
    *file = adapter->file = CreateEventW(NULL, TRUE, FALSE, NULL);
    return ND_SUCCESS;
}

static HRESULT query(Object *adapter, Limits *limits, ULONG *len) {
    ENTER(adapter, ADAPTER);
    ULONG room = *len;
    if (room < (*len = sizeof *limits)) return ND_BUFFER_OVERFLOW;
    REQUIRE(limits->version != 0, "InfoVersion is set before Query");
    *limits = adapter->card->limits;
    return ND_SUCCESS;
}

static HRESULT resolve(Object *provider, const struct sockaddr *address, ULONG len, UINT64 *id) {
    ENTER(provider, PROVIDER);
    Card *card = card_at(address, len);
    if (card) *id = card->limits.id;
    return card ? ND_SUCCESS : ND_INVALID_ADDRESS;
}

static HRESULT open_adapter(Object *provider, const GUID *interface_id, UINT64 id, void **made) {
    static void *const table[] = {
        UNKNOWN_METHODS, create_file, query, list_addresses, create_completions, create_region, unused_method,
        create_shared_queue, create_pair, create_pair_on_shared, create_connector, create_listener,
    };
    ENTER(provider, PROVIDER);
    check_creation(provider, interface_id, 0xd89c798c, NULL);
    if (id - 1 >= CARDS || cards[id - 1].is_removed) return ND_INVALID_PARAMETER;
    Object *adapter = *made = create(sizeof *adapter, ADAPTER, table, NULL, NULL);
    adapter->adapter = adapter, adapter->card = &cards[id - 1], adapter->removals = adapter->card->removals;
    return ND_SUCCESS;
}

__declspec(dllexport) HRESULT DllGetClassObject(const GUID *provider, const GUID *id, void **made) {
    static void *const table[] = {UNKNOWN_METHODS, list_addresses, resolve, open_adapter};
    static const GUID wanted = {0x49eae6c1, 0x76c4, 0x46d0, {0x80, 0x03, 0x5c, 0x2e, 0xaa, 0x2c, 0x9a, 0x8e}};
    REQUIRE(provider->Data1 == 2, "the class is the provider's name in the catalog");
    if (memcmp(id, &wanted, sizeof wanted)) return E_NOINTERFACE;
    EnterCriticalSection(&lock);
    *made = create(sizeof(Object), PROVIDER, table, NULL, NULL);
    LeaveCriticalSection(&lock);
    return ND_SUCCESS;
}

__declspec(dllexport) HRESULT DllCanUnloadNow(void) { return S_FALSE; }

/* For tests: "remove" takes an adapter away, "silence" stops its traffic and tells no one, and "heal" ends both. */
__declspec(dllexport) void nd_double_strike(int index, const char *fault) {
    Card *card = &cards[index];
    EnterCriticalSection(&lock);
    card->is_silent = !strcmp(fault, "silence");
    card->is_removed = !strcmp(fault, "remove");
    if (card->is_removed) {
        card->removals++;
        end_all_on(card, ND_DEVICE_REMOVED);
    }
    for (Wire *wire = wires; wire; wire = wire->next) {
        if (wire->card == card && card->is_removed && wire->pair) fail_pair(wire->pair, ND_CANCELED);
        WakeAllConditionVariable(&wire->changed);
    }
    LeaveCriticalSection(&lock);
}

/* For tests: the "objects" that are alive, or the bytes that this process's reads and writes have "moved". */
__declspec(dllexport) long long nd_double_count(const char *what) {
    return strcmp(what, "objects") ? direct_bytes : live_objects;
}

BOOL WINAPI DllMain(HINSTANCE library, DWORD reason, void *reserved) {
    (void)library, (void)reserved;
    if (reason == DLL_PROCESS_ATTACH) InitializeCriticalSection(&lock);
    return TRUE;
}
