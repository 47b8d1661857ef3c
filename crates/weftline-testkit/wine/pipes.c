/* Wine cannot list named pipes. This has a program leave a file in C:\pipes for each that it makes, and list that folder
 * in their place. */
#include <windows.h>

#include <stdio.h>
#include <string.h>

#define PIPES L"\\\\.\\pipe\\"

static HANDLE WINAPI make(const WCHAR *name, DWORD open, DWORD mode, DWORD most, DWORD out, DWORD in, DWORD time,
                          SECURITY_ATTRIBUTES *rights) {
    WCHAR file[MAX_PATH];
    _snwprintf(file, MAX_PATH - 1, L"C:\\pipes\\%ls", name + wcslen(PIPES));
    CreateDirectoryW(L"C:\\pipes", NULL);
    CloseHandle(CreateFileW(file, GENERIC_WRITE, 0, NULL, OPEN_ALWAYS, 0, NULL));
    return CreateNamedPipeW(name, open, mode, most, out, in, time, rights);
}

static HANDLE WINAPI list(const WCHAR *pattern, FINDEX_INFO_LEVELS level, void *found, FINDEX_SEARCH_OPS search,
                          void *filter, DWORD flags) {
    return FindFirstFileExW(wcscmp(pattern, PIPES "*") ? pattern : L"C:\\pipes\\*", level, found, search, filter, flags);
}

/* Changes two entries of the program's table of imports. */
__attribute__((constructor)) static void replace_imports(void) {
    char *base = (char *)GetModuleHandleW(NULL);
    IMAGE_NT_HEADERS *headers = (void *)(base + ((IMAGE_DOS_HEADER *)base)->e_lfanew);
    IMAGE_DATA_DIRECTORY table = headers->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IAT];
    void **entries = (void **)(base + table.VirtualAddress);
    DWORD rights;
    VirtualProtect(entries, table.Size, PAGE_READWRITE, &rights);
    for (DWORD place = 0; place < table.Size / sizeof *entries; place++) {
        if (entries[place] == CreateNamedPipeW) entries[place] = make;
        if (entries[place] == FindFirstFileExW) entries[place] = list;
    }
    VirtualProtect(entries, table.Size, rights, &rights);
}
