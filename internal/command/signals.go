package command

import (
	"os"
	"os/signal"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// StopSignals ask a program to end. Those that were ignored at the start, as under nohup, are left out.
var StopSignals = slices.DeleteFunc([]os.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP}, signal.Ignored)

// WarningSignals are what schedulers send ahead of a time limit.
var WarningSignals = []os.Signal{syscall.SIGUSR1, syscall.SIGUSR2}

// SignalName is a name such as SIGTERM.
func SignalName(sig os.Signal) string { return unix.SignalName(sig.(syscall.Signal)) }

// SurvivePipes keeps a closed log, as after `| head`, from killing a process that holds data.
func SurvivePipes() { signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) }
