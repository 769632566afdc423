package site_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
)

// systemctl stands in for systemd on a node of the test's Slurm. It runs the
// installed unit's own command, as a Type=notify service with KillMode=mixed,
// and keeps a journal in the test's directory.
func systemctl(args []string) int {
	job := strings.TrimSuffix(strings.TrimPrefix(args[1], "lexfs@"), ".service")
	var err error
	switch args[0] {
	case "start":
		err = startUnit(job)
	case "supervise":
		err = superviseUnit(job)
	case "stop":
		err = stopUnit(job)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "systemctl:", err)
		return 1
	}
	return 0
}

func startUnit(job string) error {
	host, _ := os.Hostname()
	journal, err := os.Create("/run/test/journal-" + job + "-" + host + ".log")
	if err != nil {
		return err
	}
	supervisor := exec.Command("systemctl", "supervise", job)
	supervisor.Stderr, supervisor.SysProcAttr = journal, &syscall.SysProcAttr{Setsid: true}
	ready, err := supervisor.StdoutPipe()
	if err != nil {
		return err
	}
	if err := supervisor.Start(); err != nil {
		return err
	}
	if _, err := io.ReadFull(ready, make([]byte, 1)); err != nil {
		return errors.New("the unit ended before it was ready")
	}
	return nil
}

// superviseUnit holds a lock on its process id's file for as long as the unit is active.
func superviseUnit(job string) error {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	pid, err := os.Create("/run/lexfs/pid-" + job)
	if err != nil {
		return err
	}
	defer pid.Close()
	if err := syscall.Flock(int(pid.Fd()), syscall.LOCK_EX); err != nil {
		return err
	}
	fmt.Fprint(pid, os.Getpid())

	socket, err := net.ListenPacket("unixgram", fmt.Sprint("@notify-", os.Getpid()))
	if err != nil {
		return err
	}
	go func() {
		for message := make([]byte, 4096); ; {
			n, _, err := socket.ReadFrom(message)
			if err != nil {
				return
			}
			fmt.Fprintf(os.Stderr, "notified: %q\n", message[:n])
			if strings.Contains(string(message[:n]), "READY=1") {
				fmt.Println()
			}
		}
	}()

	service := unitCommand(job)
	service.Env = append(service.Env, "NOTIFY_SOCKET="+socket.LocalAddr().String())
	if err := service.Start(); err != nil {
		return err
	}
	go func() { _ = service.Process.Signal(<-stop) }()
	_ = service.Wait()
	fmt.Fprintln(os.Stderr, "unit ended:", service.ProcessState)
	return nil
}

func unitCommand(job string) *exec.Cmd {
	unit, _ := os.ReadFile("/run/test/prefix/lib/systemd/system/lexfs@.service")
	value := func(key string) string {
		_, rest, _ := strings.Cut(string(unit), "\n"+key+"=")
		line, _, _ := strings.Cut(rest, "\n")
		return strings.ReplaceAll(strings.TrimPrefix(line, "-"), "%i", job)
	}
	argv := strings.Fields(value("ExecStart"))
	cmd := exec.Command(argv[0], argv[1:]...)
	defaults, _ := os.ReadFile(value("EnvironmentFile"))
	cmd.Dir, cmd.Env, cmd.Stderr = "/", strings.Fields(string(defaults)), os.Stderr
	return cmd
}

func stopUnit(job string) error {
	file, err := os.Open("/run/lexfs/pid-" + job)
	if err != nil {
		return err
	}
	defer file.Close()
	if syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) == nil {
		return nil // it has ended already
	}
	text, _ := io.ReadAll(file)
	pid, err := strconv.Atoi(string(text))
	if err != nil {
		return err
	}
	return errors.Join(syscall.Kill(pid, syscall.SIGTERM), syscall.Flock(int(file.Fd()), syscall.LOCK_EX))
}
