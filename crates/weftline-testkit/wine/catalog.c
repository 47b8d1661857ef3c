/* Wine keeps no catalog of Winsock providers: its WSCInstallProvider and WSCGetProviderPath do nothing. This gives it
 * one, by replacing the two calls that read it. If ND_DOUBLE names a library, it lists that as a NetworkDirect
 * provider, beside one of version 1 and one whose library is missing. */
#include <winsock2.h>
#include <string.h>

static int WSAAPI list(int *wanted, WSAPROTOCOL_INFOW *entries, DWORD *bytes, int *error) {
    static const struct { DWORD id; int version, family; } providers[] = {
        {1, 1, AF_INET}, {3, 2 << 16, AF_INET}, {2, 2 << 16, AF_INET}, {2, 2 << 16, AF_INET6},
    };
    int added = GetEnvironmentVariableW(L"ND_DOUBLE", NULL, 0) ? ARRAYSIZE(providers) : 0;
    DWORD room = *bytes;
    *bytes = 0;
    WSAEnumProtocolsW(wanted, NULL, bytes);
    *bytes += added * sizeof *entries;
    if (room < *bytes) return *error = WSAENOBUFS, SOCKET_ERROR;
    int count = WSAEnumProtocolsW(wanted, entries, &room);
    for (int place = 0; place < added; place++) {
        entries[count++] = (WSAPROTOCOL_INFOW){
            .dwServiceFlags1 = XP1_GUARANTEED_DELIVERY | XP1_GUARANTEED_ORDER | XP1_MESSAGE_ORIENTED | XP1_CONNECT_DATA,
            .dwProviderFlags = PFL_HIDDEN | PFL_NETWORKDIRECT_PROVIDER,
            .ProviderId.Data1 = providers[place].id,
            .iVersion = providers[place].version,
            .iAddressFamily = providers[place].family,
            .iSocketType = -1,
        };
    }
    return count;
}

static int WSAAPI path(GUID *provider, WCHAR *text, int *units, int *error) {
    const WCHAR *found = provider->Data1 == 3 ? L"%SystemRoot%\\missing.dll" : L"%ND_DOUBLE%";
    if (*units <= (int)wcslen(found)) return *error = WSAEFAULT, SOCKET_ERROR;
    wcscpy(text, found);
    return 0;
}

static void replace(const char *name, void *with) {
    unsigned char *start = (void *)GetProcAddress(GetModuleHandleW(L"ws2_32"), name), jump[12] = {0x48, 0xb8, [10] = 0xff, 0xe0};
    DWORD rights;
    memcpy(jump + 2, &with, sizeof with); /* mov rax, with; jmp rax */
    VirtualProtect(start, sizeof jump, PAGE_EXECUTE_READWRITE, &rights);
    memcpy(start, jump, sizeof jump);
    VirtualProtect(start, sizeof jump, rights, &rights);
}

BOOL WINAPI DllMain(HINSTANCE library, DWORD reason, void *reserved) {
    (void)library, (void)reserved;
    if (reason == DLL_PROCESS_ATTACH) replace("WSCEnumProtocols", list), replace("WSCGetProviderPath", path);
    return TRUE;
}
