/* A plugin for qemu 7.2, as Debian 12 has it. At each system call with the number in its argument
   mark=N, it prints how many instructions the guest has run. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Debian ships no qemu-plugin.h. */
extern size_t qemu_plugin_tb_n_insns(const void *block);
extern void qemu_plugin_register_vcpu_tb_exec_inline(void *block, int op, void *sum, uint64_t step);
extern void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*call)(uint64_t, void *));
extern void qemu_plugin_register_vcpu_syscall_cb(uint64_t id,
                                                 void (*call)(uint64_t, unsigned, int64_t));

int qemu_plugin_version = 1;
static uint64_t total;
static int64_t mark;

static void translated(uint64_t id, void *block) {
  const int add = 0;
  qemu_plugin_register_vcpu_tb_exec_inline(block, add, &total, qemu_plugin_tb_n_insns(block));
}

static void called(uint64_t id, unsigned cpu, int64_t number) {
  if (number == mark) dprintf(1, "%llu\n", (unsigned long long)total);
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
  if (argc != 1 || strncmp(argv[0], "mark=", 5)) return 1;
  mark = atoll(argv[0] + 5);
  qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
  qemu_plugin_register_vcpu_syscall_cb(id, called);
  return 0;
}
