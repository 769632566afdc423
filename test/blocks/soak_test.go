package blocks

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"testing"

	"github.com/lexfs/lexfs/internal/checkpoint/model"
	"github.com/lexfs/lexfs/internal/jobtest"
)

type usage struct{ heap, goroutines, descriptors int }

func measure(t *testing.T, pid, port int) usage {
	number := func(profile, pattern string) int {
		reply, err := http.Get(fmt.Sprintf("http://127.0.0.1:%d/debug/pprof/%s", port, profile))
		must(t, err)
		defer reply.Body.Close()
		text, err := io.ReadAll(reply.Body)
		must(t, err)
		match := regexp.MustCompile(pattern).FindSubmatch(text)
		if match == nil {
			t.Fatalf("%s does not match %s", profile, pattern)
		}
		n, err := strconv.Atoi(string(match[1]))
		must(t, err)
		return n
	}
	descriptors, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
	must(t, err)
	heap := func() int { return number("heap?gc=1&debug=1", `# HeapAlloc = (\d+)`) }
	heap() // pools are emptied by the second collection
	return usage{heap(), number("goroutine?debug=1", `total (\d+)`), len(descriptors)}
}

func TestFiveHundredCheckpointsLeaveNothingBehind(t *testing.T) {
	t.Parallel()
	ports := []int{jobtest.FreePort(t), jobtest.FreePort(t)}
	j := start(t, model.Plain(64, []int{8, 16}, 2, 1), jobtest.Options{
		Flags: []string{"--extent", "4096"},
		Prepare: func(node int, cmd *exec.Cmd) {
			cmd.Args = append(cmd.Args, "--pprof", "--metrics", strconv.Itoa(ports[node]))
		},
	})
	var warm [2]usage
	for dump := range 500 {
		j.write(strconv.Itoa(dump), dump, 0, 1)
		if old := dump - 2; old >= 0 {
			wantBytes(t, j.path(strconv.Itoa(old), dump%2), j.block(old, dump%2))
			j.remove(strconv.Itoa(old), 0, 1)
		}
		if dump == 100 {
			warm = [2]usage{measure(t, j.Pid(0), ports[0]), measure(t, j.Pid(1), ports[1])}
		}
	}
	for node, before := range warm {
		var now usage
		t.Cleanup(func() { t.Logf("node %d went from %+v to %+v", node, before, now) })
		// The margins are far less than one goroutine, one descriptor or 1 KiB for each checkpoint.
		jobtest.Eventually(t, "flat memory, goroutines and descriptors", func() bool {
			now = measure(t, j.Pid(node), ports[node])
			return now.heap < before.heap+256<<10 && now.goroutines < before.goroutines+20 && now.descriptors < before.descriptors+8
		})
	}
	j.Stop()
	wantListing(t, j.Backing, "498.lat", "498.lat.json", "499.lat", "499.lat.json")
}
