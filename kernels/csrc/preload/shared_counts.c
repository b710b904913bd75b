/* Opens the memory in which the processes under `layerlag run` leave their results, and adds to it. The results are
 * stalls (instructions slowed by subnormals), by place in the code, and a record of each program that is launched. */
#include "shared_counts.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "mappings.h"
#include "process.h"
#include "python_line.h"
#include "trap/patches.h"

enum { PLACE_TRIES = 64 };
static const uint64_t MAGIC = 0x3167616c7279616c;

SharedCounts *shared;

bool open_shared_counts(void) {
    const char *path = getenv(COUNTS_VARIABLE);
    struct stat status;
    if (!path || stat(path, &status) || status.st_size != sizeof(SharedCounts)) return false;
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0) return false;
    /* The mapping keeps this lock after the file is closed. layerlag tests it to learn if a process is still
     * running. */
    flock(file, LOCK_SH | LOCK_NB);
    SharedCounts *mapped = mmap(NULL, sizeof(SharedCounts), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (mapped == MAP_FAILED || mapped->magic != MAGIC) return false;
    madvise(mapped, sizeof(SharedCounts), MADV_DONTDUMP);
    shared = mapped;
    return true;
}

/* Finds or adds the entry for an instruction and the current line of Python.
 * Returns NULL if the PLACE_TRIES slots that it tries all hold other entries. */
static Place *place_of(uintptr_t address) {
    const PythonLine *python = python_line();
    const Mapping *mapping = mapping_of(address);
    uint64_t offset = mapping->path[0] ? address - mapping->start + mapping->offset : 0;
    uint64_t key = mix(mix(mapping->path_hash, offset), python->hash) | 1;
    for (unsigned try = 0; try < PLACE_TRIES; try++) {
        uint64_t slot = ((key >> 1) + try) % MAX_PLACES, found = shared->keys[slot];
        Place *place = &shared->places[slot];
        if (!found && atomic_compare_exchange_strong(&shared->keys[slot], &found, key)) {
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
    shared->stalls += stalls;
    lock();
    Place *place = place_of(original_address(address));
    unlock();
    if (place) place->stalls += stalls;
}

void add_launch(LaunchKind kind, pid_t process, const char *program) {
    uint64_t index = shared->launch_count++;
    if (index >= MAX_LAUNCHES) return;
    Launch *launch = &shared->launches[index];
    /* If the path is too long, keep its end, since a LAUNCHED record is matched with a LOADED one by file name. */
    size_t length = strlen(program), most = sizeof launch->program - 1;
    strcpy(launch->program, program + (length > most ? length - most : 0));
    launch->process = process, launch->kind = kind;
}
