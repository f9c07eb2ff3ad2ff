/* The part of libnvidia-ml that Ray, torch and pynvml ask for. NVML lists every card, whatever the CUDA mask says.
 * FAKE_GPUS_TAKEN has one "bytes;" entry for each card, FAKE_GPUS_CAPACITY the size of a card. */
#include <dirent.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#define SUCCESS 0
#define BAD_ARGUMENT 2
#define TOO_SMALL 7
#define MAX_CARDS 64

struct card {
    unsigned index;
    uint64_t taken;
};

static struct card cards[MAX_CARDS];
static unsigned card_count;
static uint64_t capacity;

__attribute__((constructor)) static void read_machine(void) {
    char *size = getenv("FAKE_GPUS_CAPACITY"), *cursor = getenv("FAKE_GPUS_TAKEN");
    if (!size || !cursor) return;
    capacity = strtoull(size, NULL, 10);
    for (; *cursor && card_count < MAX_CARDS; card_count++) {
        cards[card_count].index = card_count;
        cards[card_count].taken = strtoull(cursor, &cursor, 10);
        if (*cursor) cursor++;
    }
}

#define NO_OP(name) int name() { return SUCCESS; }
NO_OP(nvmlInit)
NO_OP(nvmlInit_v2)
NO_OP(nvmlInitWithFlags)
NO_OP(nvmlShutdown)

#define REPLY(...) ((unsigned)snprintf(text, room, __VA_ARGS__) < room ? SUCCESS : TOO_SMALL)

const char *nvmlErrorString(int status) {
    return status == BAD_ARGUMENT ? "Invalid Argument" : "Unknown Error";
}

int nvmlSystemGetDriverVersion(char *text, unsigned room) {
    return REPLY("575.00.00");
}

int nvmlSystemGetCudaDriverVersion(int *answer) {
    *answer = 12090;
    return SUCCESS;
}

int nvmlDeviceGetName(struct card *card, char *text, unsigned room) {
    return REPLY("NVIDIA FAKE100");
}

int nvmlDeviceGetUUID(struct card *card, char *text, unsigned room) {
    return REPLY("GPU-%08x-fa4e-4000-8000-00000000cafe", card->index);
}

int nvmlDeviceGetCount_v2(unsigned *answer) {
    *answer = card_count;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct card **answer) {
    if (index >= card_count) return BAD_ARGUMENT;
    *answer = &cards[index];
    return SUCCESS;
}

int nvmlDeviceGetIndex(struct card *card, unsigned *answer) {
    *answer = card->index;
    return SUCCESS;
}

/* Compute and memory load, as two 32-bit percentages. */
int nvmlDeviceGetUtilizationRates(struct card *card, uint32_t *percent) {
    percent[0] = 0;
    percent[1] = 0;
    return SUCCESS;
}

/* With what live processes have published: a file for each, with a byte for every 64 MB. */
static uint64_t used(struct card *card) {
    char path[4096];
    uint64_t bytes = card->taken;
    snprintf(path, sizeof path, "%s.use/%u", getenv("FAKE_GPUS_LOG"), card->index);
    DIR *folder = opendir(path);
    if (!folder) return bytes;
    for (struct dirent *entry; (entry = readdir(folder));) {
        struct stat file, program;
        snprintf(path, sizeof path, "/proc/%s/exe", entry->d_name);
        if (!stat(path, &program) && !fstatat(dirfd(folder), entry->d_name, &file, 0)) bytes += file.st_size << 26;
    }
    closedir(folder);
    return bytes < capacity ? bytes : capacity;
}

/* Fields: total, free, used. */
int nvmlDeviceGetMemoryInfo(struct card *card, uint64_t *field) {
    field[0] = capacity;
    field[2] = used(card);
    field[1] = capacity - field[2];
    return SUCCESS;
}

/* Fields: the caller's version (padded to 8 bytes), total, reserved, free, used. */
int nvmlDeviceGetMemoryInfo_v2(struct card *card, uint64_t *field) {
    field[1] = capacity;
    field[2] = 0;
    field[4] = used(card);
    field[3] = capacity - field[4];
    return SUCCESS;
}
