package site

import (
	"math"
	"testing"
	"testing/fstest"
)

func TestCgroupLimitIsTheSmallestUpTheTree(t *testing.T) {
	for want, files := range map[int64]map[string]string{
		2000: {
			"proc/self/cgroup":                  "0::/job/step/task\n",
			"sys/fs/cgroup/job/memory.max":      "2000\n",
			"sys/fs/cgroup/job/step/memory.max": "max\n",
			"sys/fs/cgroup/memory.max":          "9000\n",
			"sys/fs/cgroup/other/memory.max":    "1\n",
		},
		3000: {
			"proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/job/step\n0::/\n",
			"sys/fs/cgroup/memory/job/step/memory.limit_in_bytes": "9223372036854771712\n",
			"sys/fs/cgroup/memory/job/memory.limit_in_bytes":      "3000\n",
			"sys/fs/cgroup/memory/other/memory.limit_in_bytes":    "1\n",
		},
		math.MaxInt64: {},
	} {
		root := fstest.MapFS{}
		for name, text := range files {
			root[name] = &fstest.MapFile{Data: []byte(text)}
		}
		if got := cgroupLimit(root); got != want {
			t.Errorf("got %d, want %d", got, want)
		}
	}
}

func TestBudget(t *testing.T) {
	for limit, want := range map[int64]int64{512 << 30: 4 << 30, 20 << 30: 1 << 30, 1 << 30: 51 << 20, 100 << 20: 32 << 20} {
		if got := budget(limit); got != want {
			t.Errorf("a limit of %d gave %d, want %d", limit, got, want)
		}
	}
}
