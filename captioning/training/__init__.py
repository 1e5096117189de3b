"""The parts of the trainer. gridlstm.captioning.trainer puts them together."""
