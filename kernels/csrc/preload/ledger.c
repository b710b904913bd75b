/* The memory that all the program's processes share with layerlag. */
#include "preload.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

enum { PLACE_TRIES = 64 };
static const uint64_t MAGIC = 0x3167616c7279616c;

Ledger *ledger;

bool open_ledger(void) {
    const char *path = getenv(LEDGER_VARIABLE);
    struct stat status;
    if (!path || stat(path, &status) || status.st_size != sizeof(Ledger)) return false;
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0) return false;
    /* The mapping holds the lock after the file is closed, which tells layerlag that a process is still running. */
    flock(file, LOCK_SH | LOCK_NB);
    Ledger *shared = mmap(NULL, sizeof(Ledger), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (shared == MAP_FAILED || shared->magic != MAGIC) return false;
    madvise(shared, sizeof(Ledger), MADV_DONTDUMP);
    ledger = shared;
    return true;
}

/* NULL where the table is full. */
static Place *place_of(uintptr_t address) {
    const PythonLine *python = python_line();
    const Mapping *mapping = mapping_of(address);
    uint64_t offset = mapping->path[0] ? address - mapping->start + mapping->offset : 0;
    uint64_t key = mix(mix(mapping->path_hash, offset), python->hash) | 1;
    for (unsigned try = 0; try < PLACE_TRIES; try++) {
        uint64_t slot = ((key >> 1) + try) % PLACES, found = ledger->keys[slot];
        Place *place = &ledger->places[slot];
        if (!found && atomic_compare_exchange_strong(&ledger->keys[slot], &found, key)) {
            place->offset = offset, place->line = python->line;
            strcpy(place->library, mapping->path);
            strcpy(place->script, python->script);
            return place;
        }
        if (found == key) return place;
    }
    return NULL;
}

void add_stalls(uintptr_t address, uint64_t stalls) {
    ledger->stalls += stalls;
    lock();
    Place *place = place_of(address);
    unlock();
    if (place) place->stalls += stalls;
}

void add_launch(LaunchKind kind, pid_t process, const char *program) {
    uint64_t index = ledger->launch_count++;
    if (index >= LAUNCHES) return;
    Launch *launch = &ledger->launches[index];
    /* The end of a long path is kept, since launches and arrivals are paired by the last part. */
    size_t length = strlen(program), most = sizeof launch->program - 1;
    strcpy(launch->program, program + (length > most ? length - most : 0));
    launch->process = process, launch->kind = kind;
}
