package namespace

import (
	"crypto/rand"
	"net"
	"os"
	"os/exec"
	"slices"
	"testing"

	"github.com/lexfs/lexfs/internal/mounts"
)

// TestMain lets this binary be the holder. Mounts and commands in a namespace are tested in test/site.
func TestMain(m *testing.M) {
	if !slices.Equal(os.Args[1:], []string{Command, "hold"}) {
		m.Run()
	} else if Hold() != nil {
		os.Exit(1)
	}
}

func TestADaemonTakesOverFromOneThatFailedToStartTheHolder(t *testing.T) {
	trial := exec.Command("nsenter", "--version")
	trial.SysProcAttr = mounts.NewNamespace()
	if err := trial.Run(); err != nil && os.Getenv("CI") != "true" {
		t.Skip("this needs nsenter and user namespaces:", err)
	}
	run := rand.Text()
	other, err := net.ListenUnix("unixpacket", address(run))
	if err != nil {
		t.Fatal(err)
	}
	go func() {
		if conn, err := other.Accept(); err == nil {
			_, _ = other.Close(), conn.Close()
		}
	}()
	var holders [2]int
	for i := range holders {
		n, err := Open(run)
		if err != nil {
			t.Fatal(err)
		}
		defer n.Close()
		if holders[i] = n.holder.Pid; n.holder.Mounts == ownMounts() {
			t.Error("the holder has no namespace of its own")
		}
	}
	if holders[0] != holders[1] {
		t.Errorf("one machine has the holders %v", holders)
	}
}
