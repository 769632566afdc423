package faults

import (
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/prometheus/procfs"

	"github.com/lexfs/lexfs/internal/jobtest"
)

func TestAJobUsesEveryLinkAndOutlivesAllButOne(t *testing.T) {
	t.Parallel()
	const links, writers, size = 3, 6, 32 * extent
	n := newNamespaces(t)
	for i := range links {
		n.connect(fmt.Sprint("hsn", i), fmt.Sprint("198.18.", i))
	}
	jobtest.Eventually(t, "the links come up", func() bool {
		out, _ := exec.Command("nsenter", "--net", "--target", n.pids[0], "ip", "link").Output()
		other, _ := exec.Command("nsenter", "--net", "--target", n.pids[1], "ip", "link").Output()
		return strings.Count(string(out)+string(other), "state UP") == 2*links
	})
	o := options(2, "--listen=", "--interface=hsn*", "--peer-timeout=4s")
	o.Prepare = func(node int, cmd *exec.Cmd) { n.enter(node, cmd) }
	j := jobtest.Start(t, o)
	var files []file
	for i := range writers {
		files = append(files, newRank(t).open(j.Path(i%2, "shared")))
	}
	seed := 0
	round := func() {
		seed++
		var done []<-chan error
		for i, f := range files {
			off := int64(i) * size
			done = append(done, later(func() error { return errors.Join(f.write(seed, off, size), f.read(seed, off, size)) }))
		}
		for _, d := range done {
			must(t, <-d)
		}
	}
	jobtest.Eventually(t, "data on every link", func() bool {
		round()
		daemon, err := procfs.NewProc(j.Pid(0))
		must(t, err)
		devices, err := daemon.NetDev()
		must(t, err)
		for i := range links {
			if devices[fmt.Sprint("hsn", i)].TxBytes < 4*extent {
				return false
			}
		}
		return true
	})
	// Neither node is told of these failures. Calls travel on the second of the links.
	for _, link := range []string{"hsn2", "hsn0"} {
		n.ip(0, "address flush dev "+link)
		round()
	}
	for _, f := range files {
		must(t, f.close())
	}
	j.Stop()
	wantBytes(t, j.Backing+"/shared", seed, writers*size)
}
