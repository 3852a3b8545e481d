"""SageMaker HyperPod, EC2 and Auto Scaling, with the STS, Organizations and tagging calls around them."""

from gpufleet_sim.aws.server import AwsServer

SERVER = AwsServer
