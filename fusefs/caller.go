package fusefs

import (
	"bytes"
	"os"
	"strconv"
)

// writerKilled reports whether a close is the kernel tidying up after a writer that a signal killed.
// A child that merely inherited the descriptor from a writer that lives on does not count.
func writerKilled(closer, writer uint32) bool {
	if exiting, signal := fate(closer); !exiting || signal == 0 {
		return false
	}
	exiting, _ := fate(writer)
	return exiting
}

// writerIsDone reports whether a close is by the process that last changed a file, and leaves it no way to write more.
func (fs *filesystem) writerIsDone(h *handle, closer uint32) bool {
	p, writer := fs.Processes, h.writer.Load()
	return writer != 0 && (closer == writer || p.Pid(closer) == p.Pid(writer)) && p.Descriptors(int(closer), fs.inodes.PathOf(h.inode)) == 0
}

// fate reports whether a thread is exiting or gone, and the signal that ended it, if that is known.
func fate(thread uint32) (exiting bool, signal int) {
	// Fields of proc_pid_stat(5), counted from the one after the command's name.
	const flagsField, exitCodeField, flagExiting = 9 - 3, 52 - 3, 0x4
	id := strconv.FormatUint(uint64(thread), 10)
	stat, err := os.ReadFile("/proc/" + id + "/task/" + id + "/stat")
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	if err != nil || len(fields) <= exitCodeField {
		return true, 0
	}
	flags, _ := strconv.ParseUint(string(fields[flagsField]), 10, 64)
	code, _ := strconv.Atoi(string(fields[exitCodeField]))
	return flags&flagExiting != 0, code & 0x7f
}

// writtenBy notes that a thread is changing a file. A checkpoint then waits for that process's close too.
func (h *handle) writtenBy(thread uint32) {
	if h.writer.Load() == thread {
		return
	}
	h.writer.Store(thread)
	h.header.WrittenBy(thread)
	if b, ok := h.content.(block); ok {
		b.WrittenBy(thread)
	}
}
