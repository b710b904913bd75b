"""The layers' count of a network, set beside the hardware's."""

from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.execution.subject import Subject
from layerlag.diagnose.formats.source import FileSource
from layerlag.diagnose.subnormals.worst_case import worst_case
from layerlag.kernels.isa import host_lanes

from support.networks import hardware_count


def surveyed(path, inputs, lanes=None):
    """By the layers alone. A diagnosis has the real session correct this, and so could not fail here."""
    subject = Subject(FileSource(path))
    return worst_case(subject, subject.samples(Options(inputs=inputs)), lanes or host_lanes()).survey


def assert_close(simulated, hardware, factor=1.25):
    assert hardware > 0
    assert hardware / factor <= simulated <= hardware * factor


def assert_counted(net, folder, factor=1.25):
    survey = surveyed(net.save(folder), net.feeds)
    assert_close(survey.subnormal_ops, hardware_count(net.proto(), net.feeds), factor)
    return survey
