package site

import (
	"io/fs"
	"math"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// DefaultMemory is a daemon's budget unless the user gives one: 5% of the
// memory limit, at most 4 GiB, and enough for a few extents.
func DefaultMemory() int64 {
	limit, _ := MemoryLimit()
	return budget(limit)
}

func budget(limit int64) int64 { return min(max(limit/20&^(1<<20-1), 32<<20), 4<<30) }

// MemoryLimit is the most that this process's job may use, and whether a cgroup
// rather than the machine sets it.
func MemoryLimit() (limit int64, cgroup bool) {
	limit = cgroupLimit(os.DirFS("/"))
	var machine unix.Sysinfo_t
	if unix.Sysinfo(&machine) == nil {
		if ram := int64(machine.Totalram) * int64(machine.Unit); ram <= limit {
			return ram, false
		}
	}
	return limit, limit != math.MaxInt64
}

// cgroupLimit is the smallest limit from this process's cgroup up to the root:
// schedulers put it on the job, above the step that holds the process.
func cgroupLimit(root fs.FS) int64 {
	limit := int64(math.MaxInt64)
	memberships, _ := fs.ReadFile(root, "proc/self/cgroup")
	for line := range strings.Lines(string(memberships)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		var mount, file string
		switch {
		case len(fields) < 3:
			continue
		case fields[1] == "":
			mount, file = "sys/fs/cgroup", "memory.max"
		case slices.Contains(strings.Split(fields[1], ","), "memory"):
			mount, file = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
		default:
			continue
		}
		for group := path.Clean("/" + fields[2]); ; group = path.Dir(group) {
			text, _ := fs.ReadFile(root, path.Join(mount, group, file))
			if n, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64); err == nil {
				limit = min(limit, n)
			}
			if group == "/" {
				break
			}
		}
	}
	return limit
}
